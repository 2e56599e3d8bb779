"""The compiler's output for a few dozen programs, so that a change to it shows in a diff.

``./dev disassembly`` writes the files in ``disassembly/`` anew.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import H100, Fused

from dvm_graph_fusion._compiler.plan import Planner
from dvm_graph_fusion._compiler.schedule import schedule
from dvm_graph_fusion._ir.reference import torch_dtype
from dvm_graph_fusion._targets.cpu.tiling import tile_for_cpu
from dvm_graph_fusion._targets.cuda.stacking import stacks

aten = torch.ops.aten

STORED = Path(__file__).parent / "disassembly"


def maker(dtype):
    return lambda *shape: torch.empty(shape, dtype=dtype, device="meta")


single, half, brain = map(maker, (torch.float32, torch.float16, torch.bfloat16))
int32, int64, mask = map(maker, (torch.int32, torch.int64, torch.bool))


def adam(param, grad, mean, square):
    mean = (mean * 0.9).add(grad, alpha=0.1)
    square = (square * 0.99).addcmul(grad, grad, value=0.01)
    return param.addcdiv(mean, square.sqrt() + 1e-3, value=-1e-3), mean, square


def updated(param, velocity, grad):
    new_velocity = velocity * 0.9 + grad
    new_param = param - new_velocity * 0.01
    velocity.copy_(new_velocity)
    return param.copy_(new_param)


def rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def layer_norm_backward(grad, x, mean, rstd, weight):
    return aten.native_layer_norm_backward(
        grad, x, weight.shape, mean, rstd, weight, weight, [True, True, True]
    )


def batch_norm(x, weight, bias, mean, var):
    return aten._native_batch_norm_legit_functional(x, weight, bias, mean, var, True, 0.1, 1e-5)


def rotary(x, cos, sin):
    heads = x.view(x.shape[0], -1, 64).transpose(0, 1)
    return heads * cos + torch.cat((-heads[..., 32:], heads[..., :32]), -1) * sin


def cross_entropy(x, labels):
    return aten.nll_loss_forward(aten._log_softmax(x.float(), 1, False), labels, None, 1, -100)[0]


def chain(a, b):
    for step in range(40):
        a = a.tanh() * (1 + step / 8) + b
    return a


def stencil(x):
    for _ in range(4):
        x = x[1:, 1:] * 0.5 + x[:-1, 1:] * 0.25 + x[1:, :-1] * 0.25
    return x


def unrelated(a, b, c, d):
    return (a + d[0]).exp(), (b + d[0]).amax(1), (c + d[0]).sum(0), d.t().contiguous() > 0


def two_regions(table, ids, x):
    return (aten.embedding(table, ids) * x).cumsum(0) + x.exp()


def softmax(x):
    return aten._softmax(x, -1, False)


def layer_norm(x, weight, bias):
    return aten.native_layer_norm(x, weight.shape, weight, bias, 1e-5)[0]


CASES = {
    "swiglu": (lambda a, b: aten.silu(a) * b, brain(4096, 4096), brain(4096, 4096)),
    "bias_gelu": (lambda x, b: F.gelu(x + b, approximate="tanh"), half(512, 3072), half(3072)),
    "broadcast": (lambda x, r, c: x * r + c, single(300, 70), single(70), single(300, 1)),
    "transposed": (lambda a, b: a * 2 + b.t(), single(2048, 1024), single(1024, 2048)),
    "strided": (lambda x: x[::2, 1::3].abs(), brain(100, 301)),
    "tiny": (lambda x: x.exp() - 1, single(3)),
    "where": (lambda m, a, b: torch.where(m, a, b), mask(64, 900), half(64, 900), half(900)),
    "comparisons": (lambda a, b: (a > b) & ~(a == 0), brain(700, 700), single(700, 700)),
    "rare_functions": (lambda a, b: a.sin() ** b + a.log1p() % b, single(5000), single(5000)),
    "integers": (lambda a, b: a // b + (a & 7) * b, int32(90, 100), int64(100)),
    "casts": (lambda x: (x.half(), x.int(), x.bool(), x.bfloat16().float()), single(1000, 333)),
    "adam": (adam, *[single(1024, 2048) for _ in range(4)]),
    "in_place": (updated, *[brain(1024, 2048) for _ in range(3)]),
    "softmax": (softmax, brain(8192, 1024)),
    "softmax_short": (softmax, single(5000, 7)),
    "softmax_long": (softmax, single(64, 128_256)),
    "softmax_few_rows": (softmax, single(2, 3_000_000)),
    "softmax_columns": (lambda x: aten._softmax(x, 0, False), single(500, 768)),
    "layer_norm": (layer_norm, brain(4096, 768), brain(768), brain(768)),
    "layer_norm_backward": (
        layer_norm_backward,
        *(single(4096, 768), single(4096, 768), single(4096, 1), single(4096, 1), single(768)),
    ),
    "rms_norm": (rms_norm, brain(2048, 4096), brain(2048, 4096), brain(4096)),
    "batch_norm": (batch_norm, single(32, 64, 56, 56), *[single(64) for _ in range(4)]),
    "variance": (lambda x: x.var(1), single(1000, 1000)),
    "row_sum": (lambda a, b: (a * b).sum(1), brain(16384, 4096), brain(16384, 4096)),
    "column_sum": (lambda a, b: (a * b).sum(0), brain(16384, 4096), brain(16384, 4096)),
    "short_columns": (lambda x: x.sum(0), single(200, 48)),
    "full_sum": (lambda x: (x * x).sum(), single(4096, 4096)),
    "middle_axis": (lambda x: x.amin(1), half(9, 500, 330)),
    "outer_axes": (lambda x: x.mean((0, 2)), single(90, 50, 330)),
    "count": (lambda x: ((x > 0).sum(1), (x > 0).sum(0)), single(600, 5000)),
    "any": (lambda m: m.any(1), mask(70, 4099)),
    "cross_entropy": (cross_entropy, brain(2048, 32000), int64(2048)),
    "rotary": (rotary, brain(1024, 2048), brain(1024, 64), brain(1024, 64)),
    "cat": (lambda a, b: torch.cat([a * 2, b, a.exp()], 1) + 1, single(60, 40), single(60, 3)),
    "pad": (lambda x: aten.constant_pad_nd(x * x, (1, 2, 0, 1), 3.0), single(50, 60)),
    "max_pool": (lambda x: aten.max_pool2d_with_indices(x, 3, 2, 1)[0], half(8, 16, 56, 56)),
    "product": (lambda c, a, b: c.addmm(a, b).tanh(), single(96), single(64, 8), single(8, 96)),
    "chain": (chain, single(256, 256), single(256, 256)),
    "stencil": (stencil, single(400, 400)),
    "unrelated": (unrelated, single(50), single(33, 50), single(20, 50), single(9, 50)),
    "two_regions": (two_regions, single(9, 40), int64(60), single(60, 40)),
}  # fmt: skip


def example_arguments(program):
    """The program's arguments, then its products."""
    values = [*program.arguments, *(value for value in program.values if value.op == "matmul")]
    return [maker(torch_dtype(value.dtype))(*value.shape) for value in values]


def describe_plan(device, plan):
    groups = stacks(plan) if device == "cuda" else [[launch] for launch in plan.launches]
    for buffer, shape, strides, dtype, donor in plan.allocations:
        memory = f" over buffer {donor}" if donor >= 0 else ""
        yield f"{device} buffer {buffer}: {dtype} {shape} strides {strides}{memory}"
    for number, group in enumerate(groups):
        for launch in group:
            tiling, code = launch.tiling, launch.code
            yield (
                f"\n{device} launch {number}: {tiling.lanes} x {tiling.style.elements} lanes, "
                f"vector {tiling.vector}, grain {tiling.grain}, "
                f"{code.registers} + {code.narrow_registers} registers\n{launch}"
            )


def describe_case(function, *tensors):
    for program in Fused(function, *tensors, functional=False).programs:
        yield f"{program}\ndonated {program.donated}"
        scheduled, args = schedule(program), example_arguments(program)
        for device, tiler in (("cpu", tile_for_cpu), ("cuda", H100)):
            yield ""
            yield from describe_plan(device, Planner(scheduled, tiler).plan(args))
        yield ""


@pytest.mark.parametrize("name", CASES)
def test_the_disassembly_is_as_stored(name, request):
    text, path = "\n".join(describe_case(*CASES[name])), STORED / f"{name}.txt"
    if request.config.getoption("--store-disassembly"):
        path.write_text(text)
    assert text == path.read_text(), "if this is meant, run ./dev disassembly and read the diff"


def test_every_stored_file_has_a_case():
    assert {path.stem for path in STORED.iterdir()} == set(CASES)
