"""A hot CPU kernel's build must run, and must give the interpreter's bits."""

import ctypes
import itertools
import mmap
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, Fused
from test_op_table import SPECIAL, inputs, table_cases
from test_random_graphs import STEPS
from torch.utils._pytree import tree_leaves

from dvm_graph_fusion._compiler.bytecode import ELEMENTWISE_VARIANTS
from dvm_graph_fusion._ir import dtypes
from dvm_graph_fusion._ir.ops import OPS, REDUCTIONS
from dvm_graph_fusion._ir.program import Output, Program, Value
from dvm_graph_fusion._ir.reference import torch_dtype
from dvm_graph_fusion._runtime.region import Region
from dvm_graph_fusion._targets.cpu import builds
from dvm_graph_fusion._targets.cpu.codegen import Form, arithmetic
from dvm_graph_fusion._targets.cpu.codegen.body import Body
from dvm_graph_fusion._targets.cpu.codegen.short_rows import are_grouped
from dvm_graph_fusion._targets.extension import CPU_MACHINES, native

pytest.importorskip("llvmlite")
pytestmark = pytest.mark.filterwarnings("error:dvm-graph-fusion")

aten = torch.ops.aten
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.fixture(autouse=True, params=CPU_MACHINES)
def _each_machine(request):
    if not native().select_machine(request.param):
        pytest.skip(f"this processor has no {request.param}")
    yield
    any(native().select_machine(name) for name in CPU_MACHINES)


def bits(tensor):
    return tensor.view(INTEGERS[tensor.itemsize])


def copied(tensor, at_start=False):
    """With its strides, between pages that cannot be touched: no sanitizer sees into a build."""
    data, page = tensor.new_empty(0).set_(tensor.untyped_storage()), mmap.PAGESIZE
    room = -(-data.nbytes // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (address, address + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    offset = page if at_start else page + room - data.nbytes
    copy = torch.frombuffer(memory, dtype=data.dtype, count=len(data), offset=offset).copy_(data)
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def outcome(run, args, at_start=False):
    args = [copied(arg, at_start) for arg in args]
    try:
        results = run(*args)
    except (IndexError, RuntimeError) as error:
        results = repr(error)
    return tree_leaves([results, args])


def assert_builds_agree(run, args, launches):
    """``launches`` gives the kernels of the last call. Returns the results and the arguments."""
    builds.cpu_builds().wait()
    native().forget_cpu_builds()
    builds.cpu_builds().builds.clear()
    before = native().count_built_launches()
    expected = outcome(run, args)
    assert native().count_built_launches() == before
    with builds.cpu_builds().at_once():
        outcome(run, args)
    outcome(run, args, at_start=True)
    before = native().count_built_launches()
    actual = outcome(run, args)
    built = native().count_built_launches() - before
    if isinstance(expected[0], str):
        assert built
    else:
        assert built == sum(not launch.kernel.scatters for launch in launches())
    for ours, interpreted in zip(actual, expected, strict=True):
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(bits(ours), bits(interpreted), rtol=0, atol=0)
        else:
            assert ours == interpreted
    return actual


def check(function, *args):
    fused = Fused(function, *map(copied, args), functional=False)
    assert fused.regions
    return assert_builds_agree(fused, args, lambda: fused.launches)


def built_forms():
    return [Form.from_buffer_copy(form) for form in builds.cpu_builds().builds]


def check_steps(args, steps):
    """Each step is an output."""
    values = (*inputs(args), *steps)
    strides = [torch.empty(step.shape).stride() for step in steps]
    outputs = tuple(Output(n, stride) for n, stride in enumerate(strides, len(args)))
    region = Region(replace(Program("cpu", values, outputs), specialize=True))
    assert_builds_agree(region._run, args, lambda: region._machine.last_plan.launches)


def any_bits(count, dtype):
    if dtype == torch.bool:
        return torch.rand(count) < 0.5
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def awkward(name, position, arity):
    """Every mix of special values; then random bits, NaNs of every kind and ordinary numbers."""
    dtype = getattr(torch, name)
    rows = itertools.product(SPECIAL[name], repeat=arity)
    parts = [torch.tensor([row[position] for row in rows], dtype=dtype), any_bits(1500, dtype)]
    parts.append((torch.randn(1003) * 20).to(dtype))
    if dtype.is_floating_point:
        exponent = bits(torch.tensor(torch.inf, dtype=dtype))
        parts.append((bits(any_bits(200, dtype)) | exponent).view(dtype))
    return torch.cat(parts)


@pytest.mark.parametrize("part", [slice(None), slice(-1003, -1000)], ids=["long", "short"])
@pytest.mark.parametrize("name", sorted({dtype for _, dtype in table_cases()}))
def test_every_op(name, part):
    dtype = dtypes.DTYPES[name]
    args = [awkward(name, position, 3)[part].clone() for position in range(3)]
    shape = tuple(args[0].shape)
    args.append(any_bits(len(args[0]), torch.bool))
    if dtype.is_integer:
        args.append(args[1].where(args[1] != 0, 5))
    steps = []
    for op in (OPS[op] for op, held in table_cases() if held == name):
        sources = (3, 1, 2) if op.name == "where" else tuple(range(op.arity))
        if dtype.is_integer and op.checks_integers:
            sources = (0, 4)
        steps.append(Value(op.name, sources, shape, op.result or dtype))
    check_steps(args, steps)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_every_cast(source):
    x = any_bits(5003, source)
    if source.itemsize == 2:
        x = torch.cat([torch.arange(2**16).short().view(source), x[:3]])
    elif source.itemsize > 2:
        name = str(source).removeprefix("torch.")
        scaled = torch.randn(2000) * 10.0 ** torch.randint(-9, 6, (2000,))
        x = torch.cat([x, awkward(name, 0, 1), scaled.to(source)])
    targets = list(dtypes.DTYPES.values())
    steps = [Value("cast", (0,), tuple(x.shape), dtype) for dtype in targets]
    # Casting on makes the machine round in a register, not in the store.
    steps += [Value("cast", (n + 1,), tuple(x.shape), dtypes.FLOAT64) for n in range(len(targets))]
    check_steps([x], steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_nans_that_meet_or_are_only_moved(dtype):
    def function(a, b):
        product = a * b
        moved = -a, a.abs(), a.where(b > 0, b), a.where(b > 0, product)
        return *moved, -product + b, a * product - b, (a - b) * a, b.copysign(product), -(a * 1.0)

    a, b = (any_bits(4001, dtype) for _ in range(2))
    exponent = bits(torch.tensor(torch.inf, dtype=dtype))
    bits(a)[::2] |= exponent
    bits(b)[::3] |= exponent
    check(function, a, b)


def test_only_long_functions_are_left_to_the_interpreter(monkeypatch):
    """A change to the C that the translator cannot follow would only make kernels slow."""
    called = set()

    def interpret(self, variant, *rest, original=arithmetic.Arithmetic._interpret):
        called.add(variant.op)
        return original(self, variant, *rest)

    monkeypatch.setattr(arithmetic.Arithmetic, "_interpret", interpret)
    check(lambda x: x + 1, torch.randn(3))
    (form,) = built_forms()
    for variant in ELEMENTWISE_VARIANTS:
        maths = arithmetic.Arithmetic(arithmetic.Writer(form.width), form)
        operand = maths.constant(arithmetic.TYPES[variant.operands.c_type], 1)
        maths.apply(variant, [operand] * OPS[variant.op].arity, form.width)
    roundings = {"floor", "ceil", "trunc", "round"} if form.is_plain_sse else set()
    divisions = {"floor_div", "trunc_div", "remainder", "fmod"}
    assert called == {*divisions, "pow", "checked_index", *roundings}


REDUCED = [
    ((2,), (0,)),
    ((7,), (0,)),
    ((7, 5, 3), (0, 2)),
    ((300_001,), (0,)),
    ((37, 128), (1,)),
    ((5, 1531), (1,)),
    ((70, 20_003), (1,)),
    ((3, 37), (0,)),
    ((9001, 19), (0,)),
    ((1001, 1100), (0,)),
    ((90, 5, 1133), (0, 2)),
    ((9, 50, 33), (1,)),
    ((3, 4, 5, 6, 17), (0, 2, 4)),
    ((3, 40, 5, 61, 17), (1, 3)),
]


@pytest.mark.parametrize(("shape", "dims"), REDUCED, ids=str)
def test_every_reduction(shape, dims):
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    wide = torch.randn(shape, dtype=torch.float64)
    # Products stay in range near 1, and the signs of zeros show the order of a maximum.
    signs = wide.sign()
    samples = {"prod": signs + wide / 1000, "amax": signs * 0, "amin": wide, "sum": wide}
    args, steps = [], []
    for name, reduction in REDUCTIONS.items():
        for held in reduction.identities:
            x = samples.get(name, wide) if held.dtype.is_floating else (wide * 99).long() | 1
            steps.append(Value(name, (len(args),), kept, held.dtype, dims))
            args.append(x.to(torch_dtype(held.dtype)))
    check_steps(args, steps)


def adam(param, grad, mean, square, rate):
    mean.lerp_(grad, 0.1)
    square.mul_(0.99).addcmul_(grad, grad, value=0.01)
    return param.sub_(mean / (square.abs().sqrt() + 1e-3) * rate.pow(1.5))


def add_and_norm(x, residual, weight):
    x.add_(residual)
    return x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt().to(x.dtype) * weight


def layer_norm_backward(grad, x, weight):
    _, mean, rstd = aten.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
    wanted = [True] * 3
    return aten.native_layer_norm_backward(
        grad, x, weight.shape, mean, rstd, weight, weight, wanted
    )


def strided_writes(x):
    return torch.stack([x[:, 1::2].exp(), x[:, :-1:2]], -1), torch.stack([x, -x, x.flip(1)], -1)


# The letters name the inputs: a matrix, a transposed one, a row, a column, a number, labels.
KERNELS = {
    "Adam in place": (adam, "mmmmn"),
    "add and norm in place": (add_and_norm, "mmr"),
    "LayerNorm and its backward": (layer_norm_backward, "mmr"),
    "softmax": (lambda x: (x.softmax(-1), x.log_softmax(0)), "m"),
    "cross-entropy": (lambda x, labels: F.cross_entropy(x, labels), "ml"),
    "variance": (lambda x: (x.var(1), x.std(0), x.var()), "m"),
    "one-row product": (lambda x, row: F.gelu((x * row).sum(1)), "mr"),
    "broadcast": (lambda x, row, column: F.silu(x * row + column.exp()), "mrc"),
    "transposed": (lambda a, b, c: (a * 2 + b * c, b.double().t().contiguous() + 1), "mtc"),
    "transposed norm": (lambda a, b: (a + b).softmax(1), "mt"),
    "strides": (lambda x: (x[:, 1::2] * x[:, :-1:2], x.flip(1) + x, x[::2, ::3].tanh()), "m"),
    "strided writes": (strided_writes, "m"),
    "small planes": (lambda x: F.interpolate(x[None, None, :, :40], scale_factor=(2, 3)), "m"),
    "positions": (lambda x: (x.tril(3), x.argmax(1), x + torch.arange(x.shape[1])), "m"),
    "lookups": (lambda x, at: (x.t()[at].exp(), x[:, at] * 2, x[:, at.int()].sum(1)), "ml"),
}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((37, 83), torch.float16),
        ((530, 1024), torch.float32),
        ((3, 70_001), torch.bfloat16),
        ((41, 3), torch.float32),
        ((19, 8), torch.bfloat16),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel(name, shape, dtype):
    (function, letters), (rows, columns) = KERNELS[name], shape
    shapes = {"m": shape, "t": shape[::-1], "r": (columns,), "c": (rows, 1), "n": ()}
    args = [
        torch.randint(columns, (rows,)) if letter == "l" else torch.randn(shapes[letter]).to(dtype)
        for letter in letters
    ]
    args = [x.t() if letter == "t" else x for letter, x in zip(letters, args, strict=True)]
    check(function, *[x.abs() if x.dim() == 0 else x for x in args])


@pytest.mark.parametrize(("length", "width"), [(3, 4), (4, 4), (7, 8), (49, 16)])
def test_a_short_row_has_short_vectors(length, width):
    check(lambda x: F.normalize(x, dim=1), torch.randn(50, length))
    (form,) = built_forms()
    assert form.kernel.lanes == length
    assert Body(form).width == min(width, form.width)


@pytest.mark.parametrize("step", [1, 2, 3], ids="step {}".format)
def test_a_short_rows_tail_writes_nothing_beyond_it(step, request):
    """Beyond it lies the next row's first part, which an earlier kernel has written."""

    def function(first, x):
        return [torch.cat([first.to(dtype), x[:, ::step].to(dtype)], 1) for dtype in DTYPES]

    is_full = request.config.getoption("--all-samples")
    for length in range(3, 65) if is_full else (5, 9, 17, 18):
        first, x = ((torch.rand(3, n) * 99 + 1).bfloat16() for n in (256, length * step))
        check(function, first, x)
        assert any(form.kernel.lanes == length for form in built_forms())


def scaled_in_place(x, column):
    column.mul_(0.9).add_(x.mul_(column.exp()).amax(1, keepdim=True))
    return x.sum(1, keepdim=True) / column


def divided_by_counts(x, column):
    """No count is zero, but what lies beyond the last row may be."""
    counts = (x == x.amax(1, keepdim=True)).sum(1, keepdim=True)
    return (x * 99).long() + (column * 99).long() // counts


SHORT_ROWS = {
    "norm": lambda x, column: F.layer_norm(x, x.shape[1:]) * column.sin(),
    "kept values": lambda x, column: (x.tanh() * column).softmax(1).log_softmax(1),
    "row functions": lambda x, column: x * (x.sum(1, keepdim=True) * column).cos(),
    "row results": lambda x, column: (x.logsumexp(1), x.argmax(1), x.var(1) * column[:, 0]),
    "signed zeros": lambda x, column: ((x * 0).amax(1), (x * 0).amin(1), (x * 0).sum(1)),
    "NaNs": lambda x, column: x - (x + 2).log().amax(1, keepdim=True) * column.sqrt(),
    "a row's test": lambda x, column: x.where(x.mean(1, keepdim=True) > column, column),
    "in place": scaled_in_place,
    "integers": divided_by_counts,
}


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((83, 9), torch.float32), ((17, 49), torch.bfloat16), ((4099, 100), torch.float32)],
    ids=str,
)
@pytest.mark.parametrize("name", SHORT_ROWS)
def test_short_rows_go_through_their_passes_together(name, shape, dtype):
    check(SHORT_ROWS[name], torch.randn(shape).to(dtype), torch.randn(shape[0], 1).to(dtype))
    assert any(are_grouped(Body(form)) for form in built_forms())


@pytest.mark.parametrize("place", [0, 36])
def test_one_of_the_short_rows_divides_by_zero(place):
    x = torch.randint(1, 9, (37, 10))
    x[place] = 0
    error, *_ = check(lambda x: x + 99 // x.sum(1, keepdim=True), x)
    assert "ZeroDivisionError" in error
    assert any(are_grouped(Body(form)) for form in built_forms())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_small_stride_reads_nothing_beyond_its_lanes(stride, dtype, request):
    def function(x):
        picked = x[::stride]
        return picked.clone(), picked.flip(0).float().exp(), torch.stack([picked, picked + 1], 1)

    is_full = request.config.getoption("--all-samples")
    for length in (*(range(8, 66) if is_full else (9, 17, 18)), 256, 261):
        check(function, any_bits((length - 1) * stride + 1, dtype))
        assert any(o.lane_stride == stride for form in built_forms() for o in form.kernel.operands)


@pytest.mark.parametrize("stride", [2, 3, 4])
def test_a_strided_tail_reads_nothing_beyond_its_lanes(stride, request):
    def function(a, b, c):
        return (a[..., None].maximum(b) + c).clamp(-5, 5)

    for length in range(8, 66) if request.config.getoption("--all-samples") else (9, 17, 18):
        shapes = (3, length), (length, stride), (3, length, stride)
        check(function, *map(torch.randn, shapes))
        assert any(o.lane_stride == stride for form in built_forms() for o in form.kernel.operands)


def used_constant_pages():
    """In KiB. Only LLVM maps memory that is read-only and has no name."""
    mappings = r"^\S+ r--p \S+ \S+ 0 *\n(?:.*\n)*?Referenced: +(\d+)"
    return sum(map(int, re.findall(mappings, Path("/proc/self/smaps").read_text(), re.MULTILINE)))


def test_a_build_keeps_its_constants_page_in_use():
    """Masked reads of a page that is not in use are several times slower."""
    x = torch.randn(4096)
    fused = Fused(lambda x: x * x + x, x)
    with builds.cpu_builds().at_once():
        fused(x)
    Path("/proc/self/clear_refs").write_text("2")  # of anonymous pages
    before = used_constant_pages()
    fused(x)
    assert used_constant_pages() > before


def test_packed_weights():
    def function(packed, x):
        weights = torch.cat([(packed & 15).float(), (packed >> 4).float()], 1)
        return (weights * x).sum(1), (packed.view(torch.int8).float() * x[:100]).sum(1)

    check(function, any_bits(3700, torch.uint8).view(37, 100), torch.randn(200))


@pytest.mark.parametrize("place", [0, 20, 36])
@pytest.mark.parametrize("wrong", [-50, 40, 2**40])
@pytest.mark.parametrize("dim", [0, 1])
def test_an_index_out_of_range(dim, wrong, place):
    index = torch.randint(40, (37,))
    index[place] = wrong
    error, *_ = check(lambda x, at: x.index_select(dim, at) + 1, torch.randn(40, 40), index)
    assert "index out of range" in error


@pytest.mark.parametrize("place", [None, 0, 36])
def test_division_by_zero_but_not_by_a_tails_padding(place):
    divisors = torch.randint(1, 9, (37,))
    if place is not None:
        divisors[place] = 0
    result, *_ = check(lambda a, b: a // b + a % b, torch.randint(-99, 99, (37,)), divisors)
    assert isinstance(result, torch.Tensor) if place is None else "ZeroDivisionError" in result


def test_random_graphs(request):
    """Unlike those that eager judges, these have numbers that round."""
    choose = random.Random(request.node.name)
    for _ in range(300 if request.config.getoption("--all-samples") else 20):
        steps = [
            (choose.choice(list(STEPS)), *(choose.randrange(10) for _ in range(3)))
            for _ in range(choose.randint(3, 12))
        ]

        def function(*values, steps=steps):
            values = list(values)
            for name, first, second, n in steps:
                x, y = values[-1 - first % 4 % len(values)], values[-1 - second % len(values)]
                values.append(STEPS[name](x, y, n) if x.numel() < 50_000 else x[:1])
            return [value * 1 for value in values[3::3]] + [values[-1] * 1]

        sizes = choose.choices([2, 3, 6, 17, 32, 67], k=3)
        kinds = [torch.float32, torch.float32, torch.bfloat16, torch.half, torch.double, torch.long]
        a, b, c = (
            (torch.randn(shape) * 2).to(choose.choice(kinds))
            for shape in (sizes, sizes[1:], sizes[::-1])
        )
        check(function, a, b, c.permute(2, 1, 0))
