"""Every op of the table, on every machine, against its reference."""

import itertools
import math

import pytest
import support
import torch

from dvm_graph_fusion._ir.dtypes import DOUBLE, DTYPES, FLOAT32, dtype_named
from dvm_graph_fusion._ir.ops import OPS, REDUCTIONS
from dvm_graph_fusion._ir.program import Output, Program, Value
from dvm_graph_fusion._ir.reference import interpret, torch_dtype
from dvm_graph_fusion._runtime.region import Region
from dvm_graph_fusion._targets.extension import CPU_MACHINES


def special_integers(dtype):
    limits = torch.iinfo(torch_dtype(dtype))
    numbers = (0, 1, -1, 2, -2, 3, 7, -7, 2**40 + 1, -(2**40), limits.max, -limits.max)
    return [number for number in numbers if limits.min <= number <= limits.max]


SPECIAL = {
    "float32": [
        *(0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 0.1, 7.25, 80.0, 1e-40, 1e30, -1e30),
        *(math.inf, -math.inf, math.nan),
    ],
    "float64": [
        *(0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 0.1, 7.25, 700.0, 1e-310, 1e200, -1e30),
        *(math.inf, -math.inf, math.nan),
    ],
    "bool": [False, True],
    **{name: special_integers(dtype) for name, dtype in DTYPES.items() if dtype.is_integer},
}
LOGICAL = ("and", "or", "xor", "not")


def run_both(values, args):
    shape = values[-1].shape
    strides = torch.empty(shape).stride()
    program = Program(str(args[0].device), tuple(values), (Output(len(values) - 1, strides),))
    region = Region(program)
    (actual,) = region._run(*args)
    assert region._machine.last_plan is not None
    return actual, interpret(program, args)[0]


def inputs(args):
    return [
        Value("tensor", (), tuple(a.shape), dtype_named(a.dtype), (n,)) for n, a in enumerate(args)
    ]


def table_cases():
    for op in OPS.values():
        if op.reference and op.name != "checked_index":
            if op.floats:
                yield op.name, "bool" if op.name in LOGICAL else "float32"
            if op.expression(DOUBLE):
                yield op.name, "float64"
            if op.ints:
                yield from ((op.name, name) for name, dtype in DTYPES.items() if dtype.is_integer)


@pytest.mark.parametrize(("name", "dtype"), list(table_cases()))
def test_elementwise_op_on_special_values(machine, name, dtype):
    op = OPS[name]
    dtypes = ["bool", dtype, dtype] if name == "where" else [dtype] * op.arity
    rows = list(itertools.product(*(SPECIAL[each] for each in dtypes)))
    is_float = DTYPES[dtype].is_floating
    if not is_float and op.checks_integers:
        rows = [row for row in rows if row[1] != 0]
    if not is_float and name == "pow":
        rows = [row for row in rows if abs(row[1]) < 64]
    if is_float and name in ("floor_div", "remainder", "fmod"):
        # Eager's own vector fmod is undefined where the quotient overflows.
        rows = [(a, b) for a, b in rows if not (math.isfinite(a) and abs(a) > 1e37 * abs(b) > 0)]
    columns = zip(zip(*rows, strict=True), dtypes, strict=True)
    args = [torch.tensor(c, dtype=getattr(torch, d), device=machine) for c, d in columns]
    step = Value(name, tuple(range(op.arity)), (len(rows),), op.result or DTYPES[dtype])
    actual, expected = run_both([*inputs(args), step], args)
    if name in ("asinh", "acosh"):  # Eager's vector loop overflows halfway, and its other does not.
        expected = torch.stack([getattr(x, name)() for x in args[0]])
    precise = {"rtol": 1e-14, "atol": 1e-15} if actual.dtype == torch.float64 else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **precise)


@pytest.mark.parametrize("target", support.DTYPES, ids=str)
@pytest.mark.parametrize("source", support.DTYPES, ids=str)
def test_cast(machine, source, target):
    numbers = torch.randn(1000) * 10.0 ** torch.randint(-9, 5, (1000,))
    if source.is_floating_point and not dtype_named(target).is_integer:
        edges = [*SPECIAL["float32"], 65504.0, 65519.9, 65520.0, 2**-24, 2**-25, 1 + 2**-8]
        numbers = torch.cat([numbers, torch.tensor(edges)])
    if target == torch.float8_e4m3fn:  # What overflow gives differs, so the rules see to it.
        numbers = numbers.clamp(-448, 448) if source.is_floating_point else numbers.clamp(0, 448)
    x = numbers.to(machine, source)
    cast = Value("cast", (0,), tuple(x.shape), dtype_named(target))
    # Casting on to float32 makes the machine round in a register, not in the store.
    for steps in ([cast], [cast, Value("cast", (1,), cast.shape, FLOAT32)]):
        actual, expected = run_both([*inputs([x]), *steps], [x])
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(
            actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.parametrize("machine", CPU_MACHINES, indirect=True)
@pytest.mark.parametrize("target", [d for d in DTYPES.values() if d.is_integer], ids=str)
@pytest.mark.parametrize("source", [*support.FLOATS, torch.float64], ids=str)
def test_a_cast_out_of_range_gives_what_eager_does_on_this_processor(machine, source, target):
    sizes = [300, 70_000, 2**31 - 128, 2**31 - 0.5, 2**31, 3e9, 2**63, 1e30, math.inf, math.nan]
    x = torch.tensor([*sizes, *(-size for size in sizes)], dtype=torch.float64).to(source)
    actual, _ = run_both([*inputs([x]), Value("cast", (0,), tuple(x.shape), target)], [x])
    # On Arm, eager's vector loop for float64 disagrees with its other.
    assert torch.equal(actual, torch.stack([each.to(actual.dtype) for each in x]))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (name, torch_dtype(held.dtype))
        for name, row in REDUCTIONS.items()
        for held in row.identities
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((7,), (0,)),
        ((300_001,), (0,)),
        ((37, 3), (1,)),
        ((37, 48), (1,)),
        ((5, 768), (1,)),
        ((3, 20_000), (1,)),
        ((700, 768), (1,)),
        ((3, 37), (0,)),
        ((5000, 3), (0,)),
        ((1001, 1100), (0,)),
        ((9, 5, 33), (0, 2)),
        ((9, 50, 33), (1,)),
        ((3, 4, 5, 6, 17), (0, 2, 4)),
        ((3, 4, 5, 6, 17), (1, 3)),
    ],
    ids=str,
)
def test_reduction(machine, name, dtype, shape, dims):
    # Whole numbers make every order of summing exact; their sign keeps padding from hiding.
    x = torch.randint(1, 50, shape).to(machine, dtype) * (-1 if name in ("amax", "peak") else 1)
    if name == "prod":
        x = (x % 2 * 2 - 1) * (1 + (torch.rand(shape, device=machine) * x.numel() < 20))
    kept = tuple(1 if dim in dims else size for dim, size in enumerate(shape))
    (value,) = inputs([x])
    actual, expected = run_both([value, Value(name, (0,), kept, value.dtype, dims)], [x])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("machine", CPU_MACHINES, indirect=True)
@pytest.mark.parametrize(("name", "places"), [("exp", 1.3), ("expm1", 2.0), ("erf", 2.0)])
def test_the_cpus_own_functions_are_right_to_about_the_last_place(machine, name, places):
    x = torch.cat([torch.linspace(-190, 90, 1_000_003), torch.randn(300_000) ** 5])
    (value,) = inputs([x])
    actual, _ = run_both([value, Value(name, (0,), value.shape, FLOAT32)], [x])
    exact = getattr(x.double(), name)()
    rounded, is_finite = exact.float().abs(), exact.float().isfinite()
    last_place = rounded.nextafter(torch.tensor(math.inf)) - rounded
    assert torch.equal(actual.isfinite(), is_finite)
    assert ((actual - exact).abs() / last_place)[is_finite].max() < places
