"""float64, the floats and integers of one byte, and bits."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import ALL_ROUTES, DEVICES, Fused, assert_same, check, compiled, fused_ops, sample
from torch.utils._pytree import tree_leaves

from dvm_graph_fusion._ir.dtypes import READINGS

pytestmark = pytest.mark.parametrize("device", DEVICES)

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
PRECISE = {"rtol": 1e-13, "atol": 1e-13}


def stencil(u, step):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return (u[1:-1, 1:-1] + step * (around - 4.1 * u[1:-1, 1:-1])).tanh() * 1e200


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_float64_keeps_every_digit_of_its_numbers(device, route):
    u = torch.randn(40, 70, dtype=torch.float64, device=device)
    run = compiled(stencil, route)
    for step in (0.1, 0.3, 0.7, 1 / 3):
        assert_same(run(u, step) / 1e200, stencil(u, step) / 1e200, **PRECISE)
    assert "tanh" in fused_ops()


def test_float64_reductions_and_their_results_share_a_region(device):
    def function(x):
        return (x - x.mean()) / x.square().sum().sqrt(), x.sum(0), x.softmax(1), x.amax(1)

    x = torch.randn(300, 1001, dtype=torch.float64, device=device)
    assert len(check(function, x, **PRECISE).regions) == 1


def test_one_number_in_both_precisions(device):
    def function(x, number):
        return x * number + x.float() * number, (x * number).long()

    x = torch.randn(50, dtype=torch.float64, device=device) * 100
    for number_device in {"cpu", device}:
        check(function, x, torch.tensor(0.1, dtype=torch.float64, device=number_device), **PRECISE)


def test_a_float64_result_as_a_number_for_float32(device):
    x, y = sample((6, 3), torch.float64, device), sample((5,), device=device)
    check(lambda x, y: torch.maximum(y, x.amax()), x, y)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_rounds_and_overflows_as_eager(device, dtype):
    every = torch.arange(256, device=device).byte().view(dtype)
    check(lambda x: x.float() * 1, every, rtol=0, atol=0)
    values = every.float().nan_to_num(0, 0, 0).sort().values
    ties = (values[1:] + values[:-1]) / 2
    edges = torch.tensor([464, 465, 480, 61439, 61440, 1e9, math.inf, math.nan], device=device)
    x = torch.cat([values, ties, ties * (1 + 2**-20), ties * (1 - 2**-20), edges, -edges])
    fused = Fused(lambda x: (x * 1).to(dtype), x)
    ours, eager = fused(x), x.to(dtype)
    assert not fused.left
    assert torch.equal(ours.view(torch.uint8)[~x.isnan()], eager.view(torch.uint8)[~x.isnan()])
    assert ours.float()[x.isnan()].isnan().all()


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_arithmetic_in_float8_stays_with_pytorch(device, dtype):
    x = sample((8,), device=device).to(dtype)
    assert Fused(lambda x: x * x, x).left == ["aten.mul.Tensor"]


@pytest.mark.parametrize(
    ("whole", "real"),
    [
        (torch.int64, torch.float64),
        (torch.int32, torch.float32),
        (torch.int16, torch.bfloat16),
        (torch.int16, torch.float16),
        (torch.uint8, torch.float8_e5m2),
    ],
    ids=str,
)
def test_bit_casts_keep_every_bit(device, whole, real):
    bits = torch.randint(256, (3000 * whole.itemsize,), device=device).byte().view(whole)
    check(lambda x: (x.view(whole) >> 3) ^ 5, bits.view(real), kernels=1)
    check(lambda x: (x ^ 1).view(real).view(whole) << 1, bits)
    check(lambda x: (x & 63).view(real).double() * 2, bits, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FLOAT8], ids=str)
def test_moves_keep_the_bits_of_every_nan(device, dtype):
    def function(x, rows):
        return torch.cat([x, x[1:].t().contiguous().t()]), x.index_select(0, rows)

    bits = torch.arange(2**16, device=device).short().view(256, 256)
    args = bits.view(dtype), torch.randperm(256, device=device)
    fused = Fused(function, *args)
    for ours, eager in zip(fused(*args), function(*args), strict=True):
        assert torch.equal(ours.view(torch.uint8), eager.view(torch.uint8))
    assert not fused.left


CHOICES = {
    "between tensors": lambda x, mask: x.where(mask, x.t()),
    "zero": lambda x, mask: x.triu(),
    "a number": lambda x, mask: x.masked_fill(mask, -0.1),
    "twice": lambda x, mask: x.masked_fill(mask, -math.inf).masked_fill(mask.t(), -0.0),
    "beside arithmetic": lambda x, mask: (x.masked_fill(mask, 3), mask.to(x.dtype) * 0.5),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", CHOICES)
def test_choices_keep_the_bits_of_every_nan(device, dtype, name):
    bits = torch.arange(2**16, device=device).short().view(256, 256)
    args = bits.view(dtype), torch.rand(256, 256, device=device) < 0.5
    fused = Fused(CHOICES[name], *args)
    pairs = zip(tree_leaves(fused(*args)), tree_leaves(CHOICES[name](*args)), strict=True)
    assert all(torch.equal(ours.view(torch.int16), x.view(torch.int16)) for ours, x in pairs)
    assert not fused.left


@pytest.mark.parametrize("number", [3, 1e-6, 1e-3, 65504, math.nan])
def test_a_chosen_number_may_be_an_operand_too(device, number):
    def function(x, y, mask):
        chosen = y.where(mask, number)
        return x.masked_fill(mask, number), chosen, chosen.float() * number

    x, y = (sample((9, 40), torch.float16, device) for _ in range(2))
    check(function, x, y, x > 0, kernels=1)
    check(lambda x, mask: x.masked_fill(mask, number), x, x > 0, rtol=0, atol=0)


def test_a_bit_cast_never_lends_its_memory_to_another_dtype(device):
    def function(a, b):
        return (a @ b).view(torch.int16) + 1

    check(function, *[sample((16, 16), torch.int32, device).bfloat16()] * 2)


UNPACKINGS = {
    "whole": lambda w: w,
    "low": lambda w: (w & 15) - 8,
    "high": lambda w: (w >> 4) & 15,
    "high, by division": lambda w: w // 16,
    "low, signed": lambda w: (w.char() << 4) >> 4,
    "widened first": lambda w: w.int() % 16 - 8,
}


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("name", UNPACKINGS)
def test_a_load_picks_the_bits_of_a_byte(device, dtype, name):
    every = torch.arange(256, device=device).to(dtype).repeat(5)
    fused = check(lambda w: UNPACKINGS[name](w).bfloat16() * 2, every, kernels=1)
    is_reading = fused.launches[0].kernel.accesses[-1].kind in READINGS
    assert is_reading == ((name, dtype) != ("low", torch.uint8))  # That one wraps round.


def test_other_arithmetic_on_bytes_is_done_in_integers(device):
    a, b = (torch.randint(256, (999,), device=device).byte() for _ in range(2))
    check(lambda a, b: ((a & 15) + (b & 15)).float() + ((a >> 3) - 1).half(), a, b)
    check(lambda a: F.relu(a.short() - 300 + a).bfloat16() + (a.int() + 1000).bfloat16().float(), a)
