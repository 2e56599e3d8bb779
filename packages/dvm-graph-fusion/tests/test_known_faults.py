"""Mistakes that other fusers have made, through both ways in."""

import math

import pytest
import torch
from support import DEVICES, ROUTES, assert_same, compiled, fused_ops, reasons, sample

import dvm_graph_fusion as dvm

NAN = math.nan

pytestmark = [pytest.mark.parametrize("route", ROUTES), pytest.mark.parametrize("device", DEVICES)]


@pytest.fixture
def tensor(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype, device=device)


def test_two_groups_that_wait_on_each_other(route, tensor):
    def function(x, y):
        a, b = x + 1, y + 1
        return a + b.cumsum(0), b + a.cumsum(0)

    result = compiled(function, route)(tensor([1.0, 2.0]), tensor([3.0, 4.0]))
    assert_same(result, (tensor([6.0, 12.0]), tensor([6.0, 10.0])))
    assert (fused_ops(), reasons()) == ({"add"}, {"aten.cumsum.default": "no rule for this op"})


def test_outputs_keep_eagers_strides(route, tensor):
    def function(x, y):
        return x.t().mul_(2), y.t() * 2

    rows = [[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]]
    for result in compiled(function, route)(tensor(rows), tensor(rows)):
        assert (result.tolist(), result.stride()) == ([[0, 6], [2, 8], [4, 10]], (1, 3))
    assert "mul" in fused_ops()


def test_nan_survives_and_integers_promote(route, tensor):
    def function(a, b, integers):
        return torch.maximum(a, b), a.clamp_min(0.5), integers.clamp_min(1.5)

    result = compiled(function, route)(tensor([NAN, 1.0]), tensor([0.0, NAN]), tensor([1, 2]))
    assert_same(result, (tensor([NAN, NAN]), tensor([NAN, 1.0]), tensor([1.5, 2.0])))
    assert reasons() == {}


def test_an_explicit_cast_rounds(route, tensor):
    result = compiled(lambda x: x.half().square().float(), route)(tensor([5000.0]))
    assert result.tolist() == [math.inf]
    assert reasons() == {}


def test_no_elements(route, device, tensor):
    def function(x):
        return x.argmin(1).view(0, 1).expand(0, 3) + 1, x.sum(0), x.mean(0)

    empty, total, mean = compiled(function, route)(torch.empty(0, 3, device=device))
    assert empty.shape == (0, 3)
    assert_same((total, mean), (tensor([0.0] * 3), tensor([NAN] * 3)))
    assert dvm.report().regions == ()


def test_float16_sums_are_wide(route, device, tensor):
    def function(a, ones, b):
        return a.sum(), ones.sum(), b.mean()

    half = torch.float16
    args = tensor([60000, 60000, -60000], half), tensor([1] * 4096, half), tensor([60000] * 2, half)
    result = compiled(function, route)(*args)
    assert_same(result, [tensor(value, half) for value in (60000, 4096, 60000)], rtol=0, atol=0)
    assert "sum" in fused_ops()


def test_zero_dimensional_tensors_and_numbers(route, tensor):
    def function(a, b, c, five):
        return a * b + c, torch.where(c > 0, 1.0, 2.0), five.mean(0)

    half = torch.float16
    result = compiled(function, route)(tensor(2, half), tensor(3.0), tensor([1], half), tensor(5.0))
    assert_same(result, (tensor([7], half), tensor([1.0]), tensor(5.0)))
    assert {"mul", "add", "where"} <= fused_ops()


def test_a_read_stays_before_a_write(route, device):
    def function(a, b):
        result = a * 2 + 1
        a.copy_(b)
        return result, a.exp()

    a, b = sample((5,), device=device), sample((5,), device=device)
    ours = a.clone()
    assert_same((compiled(function, route)(ours, b), ours), (function(a, b), a))
    assert {"mul", "add"} <= fused_ops()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_operand_that_is_also_added(route, device, dynamic):
    def function(scale, a, b):
        return (a @ b * scale + b).relu()

    run = compiled(function, route, dynamic=dynamic)
    for size in (6, 9):
        args = size, sample((size, size), device=device), sample((size, size), device=device).t()
        assert_same(run(*args), function(*args))
    assert "mm" in fused_ops()


def test_cond(route, device):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.exp() + 1, lambda x: x.abs() * 2, (x * 3,)) - 1

    run = compiled(function, route, fullgraph=True)
    for sign in (1, -1):
        x = sample((4,), device=device).abs() * sign
        assert_same(run(x), (3 * x).exp() if sign > 0 else (3 * x).abs() * 2 - 1)
    assert {"mul", "sub"} <= fused_ops()


def test_mixed_branches_alpha_and_isfinite(route, device, tensor):
    def function(half, single):
        return torch.where(single.isfinite(), half, single).sub(half, alpha=3)

    args = tensor([1, 2, 3], torch.float16), tensor([0.5, math.inf, NAN])
    assert_same(compiled(function, route)(*args), tensor([-2.0, math.inf, NAN]))
    assert reasons() == {}


def test_a_backward_compiled_after_the_block_is_fused(route, device):
    x = sample((5,), device=device).requires_grad_()
    loss = compiled(lambda x: x.sin().sum(), route)(x)
    assert not dvm.is_enabled()
    loss.backward()
    assert_same(x.grad, x.detach().cos())
    assert "cos" in fused_ops()


def test_a_cpu_scalar_in_a_device_expression(route, device):
    def function(x, scale):
        return (x * scale + 1).relu()

    run, x = compiled(function, route), sample((5,), device=device)
    for scale in (torch.tensor(2.0), torch.tensor(-3.0), torch.tensor(0.1, dtype=torch.float64)):
        assert_same(run(x, scale), function(x, scale))
    assert {"mul", "add"} <= fused_ops()
