"""The real builder and the real launch path. No kernel runs, so there are no values to check."""

import contextlib
import os
import re
import sys

import pytest
import torch
import torch_npu
from npu_rigs import cann
from random_graphs import long_graphs, random_graph
from support import ROUTES, Fused, compiled, fused_ops, reasons
from torch._subclasses import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dvm_graph_fusion as dvm
from dvm_graph_fusion._ir.dtypes import INT64
from dvm_graph_fusion._npu_check import command
from dvm_graph_fusion._npu_check.cases import CASES, MODELS
from dvm_graph_fusion._targets.ascend import toolkit
from dvm_graph_fusion._targets.ascend.ops import COMPOSED, NATIVE
from dvm_graph_fusion._targets.ascend.stages import ROOM

NPU = torch.device("npu:0")
IS_950 = "950" in os.environ.get("STAND_IN_SOC", "")
TAGS = {torch.int32: "int32", torch.int64: "int32"}  # int64 is computed as two halves


def _compare(kind):
    return rf"Compare\.{{}}.*cmp_type\({kind}\)"


# Patterns for the disassembly, where {} is the dtype that the op is computed in.
INSTRUCTIONS = {
    **{name: rf"{name.title()}\.{{}}" for name in ("add", "sub", "mul", "div", "pow", "sqrt")},
    **{name: rf"{name.title()}\.{{}}" for name in ("maximum", "minimum", "log", "abs", "exp")},
    **{name: rf"{name.title()}\.{{}}" for name in ("floor", "ceil", "trunc", "round")},
    "eq": _compare("Equal"),
    "ne": _compare("NotEqual"),
    "lt": _compare("Less"),
    "le": _compare("LessEqual"),
    "gt": _compare("Greater"),
    "ge": _compare("GreaterEqual"),
    "where": r"Select\.{}",
    "logical_and": r"Minimum\.fp16",
    "logical_or": r"Maximum\.fp16",
    "logical_xor": r"Maximum\.fp16(?s:.*)Minimum\.fp16",
    "logical_not": r"Muls\.fp16.* -1",
    "rsqrt": r"Sqrt\.{0}(?s:.*)sDiv\.{0}",
    "reciprocal": r"sDiv\.{}",
    "neg": r"Muls\.{}.* -1",
    "relu": r"Maximums\.{}.* 0",
    **dict.fromkeys(("sigmoid", "silu", "silu_backward"), r"Exp\.{0}(?s:.*)sDiv\.{0}"),
    **dict.fromkeys(("gelu_tanh", "gelu_tanh_backward"), r"Muls\.{0}.* 0.044715(?s:.*)Exp\.{0}"),
    "isfinite": r"Abs\.{0}(?s:.*)CompareS\.{0}.* inf",
    "nan_in_maximum": r"Maximum\.{}",
    "negative_base": r"Pow\.{}",
    "promotion": r"Cast\w+\.fp32(?s:.*)Add\.fp32",
    **{f"to_{name}": rf"Cast\w+\.{name}" for name in ("int32", "int64", "bool")},
    "to_float32": r"Cast\w+\.fp32",
    "to_float16": r"Cast\w+\.fp16",
    "to_bfloat16": r"Cast\w+\.bf16",
    **dict.fromkeys(("sum", "sum_of_all", "layer_norm"), r"SumX\.{}"),
    "sum_of_columns": r"AtomicCum\.{}.*red_op\(0\)",
    "amax": r"MaxX\.{}",
    "amin": r"MinX\.{}",
    "std": r"SumX\.{0}(?s:.*)Sqrt\.{0}",
    "softmax": r"MaxX\.{0}(?s:.*)Exp\.{0}",
    **{
        f"mm_{'nt'[a]}{'nt'[b]}": rf"MatMul.*trans_a\({a}\), trans_b\({b}\)(?s:.*)Maximums"
        for a in (0, 1)
        for b in (0, 1)
    },
    **dict.fromkeys(("bmm", "matmul"), r"MatMul(?s:.*)Maximums"),
    "batched_matmul": r"MatMul.*trans_b\(1\)(?s:.*)Maximums",
    **dict.fromkeys(("addmm", "dynamic_addmm"), r"MatMul.*trans_b\(1\).*gm_bias(?s:.*)Maximums"),
    **dict.fromkeys(("strided", "dynamic_strided"), r"view_load(?s:.*)Abs"),
    **dict.fromkeys(("strided_columns", "transposed", "expanded"), r"Abs\.{}"),
    "reshaped": r"SumX(?s:.*)AtomicCum.*red_op\(1\)",
    "dynamic": r"Divs\.{}.* 37",
}


class AllocateOnly(TorchDispatchMode):
    """Eager ops on a 950 need CANN's operator library, so here they only allocate results."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = [getattr(leaf, "device", leaf) for leaf in tree_leaves((args, kwargs))]
        is_on_npu = any(isinstance(d, torch.device) and d.type == "npu" for d in devices)
        is_traced = FakeTensor in types or get_proxy_mode() is not None
        if is_traced or not is_on_npu or op.is_view or op.namespace != "aten":
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return args[0]

        def like(device):
            return lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)

        args, kwargs = tree_map_only(torch.Tensor, like("cpu"), (args, kwargs))
        results = op(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs))
        return tree_map_only(torch.Tensor, like(NPU), results)


@pytest.fixture(autouse=True)
def _eager_ops():
    with AllocateOnly() if IS_950 else contextlib.nullcontext():
        yield


def _expected_instruction(name, dtype):
    if dtype in TAGS and name in ("lt", "le", "gt", "ge") and not IS_950:
        return r"(Max|Min)imum\.int32(?s:.*)Compare\.int32"  # A 910B only tests ints for equality.
    if IS_950 and name.startswith("logical_"):
        return rf"Logical{name.removeprefix('logical_').replace('x', '').title()}\.bool"
    return INSTRUCTIONS[name].format(TAGS.get(dtype, "fp32"))


def npu(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).to(NPU)


def assert_same_form(actual, expected):
    assert [(t.shape, t.dtype, t.device) for t in actual] == [
        (t.shape, t.dtype, t.device) for t in expected
    ]


def assert_nothing_fell_back():
    assert not [reason for reason in reasons().values() if reason.startswith("ran op by op")]


def test_every_op_and_dtype_gets_its_instruction():
    assert toolkit.load().is_950 == IS_950
    covered, missing = set(), []
    for case in CASES:
        for dtype in case.dtypes:
            if IS_950 and torch.int64 in (dtype, case.result):
                continue
            before = cann.launches()
            actual, expected, regions = command.run_case(case, dtype, NPU)
            assert cann.launches() > before, (case.name, dtype)
            assert_same_form(actual, expected)
            listing = "".join(text for r in regions for text in r._machine.disassemble())
            if not re.search(_expected_instruction(case.name, dtype), listing):
                missing.append(f"{case.name} in {dtype}:\n{listing}")
            for values in (region._program.values for region in regions):
                covered |= {(v.op, values[v.args[-1]].dtype) for v in values if v.args}
    assert not missing, "\n".join(missing)
    rules = {(name, dtype) for name, op in (NATIVE | COMPOSED).items() for dtype in op.dtypes}
    assert {rule for rule in rules if not IS_950 or INT64 not in rule} <= covered
    assert_nothing_fell_back()


def test_fusion_imports_none_of_torch_npus_inductor_patches():
    before = cann.launches()
    compiled(lambda x: x.exp() + 1, "backend")(npu(4, 8))
    assert cann.launches() == before + 1
    assert "torch_npu._inductor" not in sys.modules


def test_a_linear_layer_and_what_follows_are_one_launch():
    def function(x, weight, bias, skip):
        return functional.silu(functional.linear(x, weight, bias)) + skip

    args = [npu(*s, dtype=torch.float16) for s in [(2, 32, 256), (256, 256), (256,), (2, 32, 256)]]
    fused, before = Fused(function, *args), cann.launches()
    assert_same_form([fused(*args)], args[-1:])
    assert cann.launches() == before + 1


@pytest.mark.parametrize(
    ("function", "instruction"),
    [
        (lambda x, n: x - n, r"Adds\.fp32.* -2\.5|BroadcastS.*1075838976(?s:.*)Sub\.fp32"),
        (lambda x, n: n - x, r"Adds\.fp32.* 2\.5|BroadcastS.*1075838976(?s:.*)Sub\.fp32"),
        (lambda x, n: n / x, r"sDiv\.fp32.* 2\.5"),
        (lambda x, n: n < x, r"CompareS\.fp32.* 2\.5.*\(Greater\)"),
        (lambda x, n: torch.where(x > 0, x, n), r"BroadcastS.*1075838976"),
        (lambda x, n: x.int() + x.shape[0], r"Adds\.int32.* 6\n"),
        # As an operand of where, a size stays with PyTorch, which refuses one beyond int32.
        (
            lambda x, n: x.int().where(x > 0, torch.zeros_like(x.int()) + x.shape[0]),
            r"BroadcastS.* 6\n",
        ),
        (lambda x, n: x.half().float(), r"CastFP32\.fp16(?s:.*)CastFP16\.fp32"),
        (lambda x, n: x.int().float(), r"CastFP32\.int32(?s:.*)CastS32\.fp32"),
    ],
)
def test_numbers_and_roundings_reach_the_bytecode(function, instruction):
    fused = Fused(function, npu(4, 8), torch.tensor(1.0), dynamic=True)
    fused(npu(6, 8), torch.tensor(2.5))
    assert re.search(instruction, fused.regions[-1].disassemble())


@pytest.mark.parametrize("dynamic", [False, True])
def test_random_graphs(dynamic):
    for seed in range(1000, 1015) if dynamic else range(120):
        function, args = random_graph(seed)
        fused, before = Fused(function, *args, dynamic=dynamic), cann.launches()
        assert_same_form(fused(*args), function(*args))
        assert cann.launches() - before >= len(fused.programs) > 0, seed
    assert_nothing_fell_back()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_kernel_is_never_called_while_its_last_launch_is_queued(dynamic):
    x = npu(24, 40)
    fused = Fused(lambda x: x.sum(0) / 3 - x.exp() / x.amax(1, True), x, dynamic=dynamic)
    before = cann.launches()
    fused(x)
    each = cann.launches() - before
    for calls in range(2, 2000):
        fused(x)
        assert cann.launches(wait=False) == before + calls * each


def test_no_kernel_outgrows_dvms_buffer():
    lengths = []
    for function, args in long_graphs():
        fused, _ = Fused(function, *args), cann.longest_bytecode()
        if IS_950 and any("int64" in reason for _, reason in fused.declined):
            continue
        fused(*args)
        lengths.append(cann.longest_bytecode())
        assert max(len(region._machine.last_kernels) for region in fused.regions) > 1
    assert 256 < min(lengths) <= max(lengths) <= ROOM
    assert_nothing_fell_back()


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_models_train(model):
    before = cann.launches()
    actual, expected, regions = command.run_model(model, NPU)
    assert_same_form(actual, expected)
    assert cann.launches() - before >= len(regions) >= 2
    assert_nothing_fell_back()


@pytest.mark.parametrize("name", ["npu_dtype_cast", "_npu_dtype_cast"])
def test_the_npu_casts_and_their_backwards(name):
    def function(x):
        return getattr(torch.ops.npu, name)(x.exp(), torch.float16) * 2

    x, before = npu(4, 8).requires_grad_(), cann.launches()
    y = compiled(function, "backend")(x)
    y.backward(npu(4, 8, dtype=torch.float16))
    assert (y.dtype, x.grad.dtype) == (torch.float16, torch.float32)
    assert cann.launches() == before + 2
    assert name in fused_ops()

    backward = getattr(torch.ops.npu, f"{name}_backward")
    fused = Fused(lambda grad: backward(grad, torch.float32), y.detach())
    assert fused(y.detach()).dtype == torch.float32
    assert "CastFP16.fp32" in fused.regions[0].disassemble()


def test_a_cast_of_bits_in_another_dtype_stays_with_pytorch():
    def function(x):
        return torch.ops.npu.npu_dtype_cast(x, torch.float32, torch_npu.hifloat8)

    assert "another dtype" in Fused(function, npu(4, dtype=torch.float16)).declined[0][1]


def test_the_check_refuses_a_device_that_computes_nothing(capsys):
    assert command.main([]) == 2
    assert "does not add correctly" in capsys.readouterr().err


def test_fuse_launches_forward_and_backward_and_guards_autocast():
    fused = dvm.fuse(lambda x, y: (x * y).exp() - x)
    for _ in range(3):
        x, y = (npu(4, 8).requires_grad_() for _ in range(2))
        before = cann.launches()
        result = fused(x, y)
        result.backward(npu(4, 8))
    assert cann.launches() == before + 2
    assert_same_form([result, x.grad, y.grad], [x] * 3)
    assert dvm.report().callables[-1].replayed
    with torch.autocast("npu"):
        fused(x, y)
    assert "autocast has changed" in str(dvm.report())
    assert_nothing_fell_back()


# torch_npu cannot load its default backend twice, so the dvm backend comes last.
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("route", "npu_backend"), [*((r, "default") for r in ROUTES), ("inductor", "dvm")]
)
def test_forward_and_backward_are_launched(route, npu_backend, dynamic, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_NPU_BACKEND", npu_backend)
    fast = compiled(lambda x, y: (x * y).exp() - x, route, dynamic=dynamic)
    for rows in (4, 9) if dynamic else (4,):
        x, y = (npu(rows, 8).requires_grad_() for _ in range(2))
        before = cann.launches()
        result = fast(x, y)
        assert cann.launches() == before + 1
        result.backward(npu(rows, 8))
        assert cann.launches() == before + 2
        assert_same_form([result, x.grad, y.grad], [x] * 3)
    assert {"mul", "exp", "sub"} <= fused_ops()
    assert_nothing_fell_back()


def test_after_torch_npu_has_wrapped_the_builder():
    import torch_npu._inductor.dvm  # noqa: F401

    x = npu(4, 8, dtype=torch.bfloat16)
    fused = Fused(lambda x: torch.where(x > 0, x, 0).sum(1), x)
    assert fused(x).dtype == torch.bfloat16
    assert "SumX.fp32" in fused.regions[0].disassemble()
