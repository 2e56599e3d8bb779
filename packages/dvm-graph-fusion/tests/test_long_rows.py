"""Rows that are too long for a GPU's registers, and the loss of a language model."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, Fused, assert_same, check, compiled, fused_ops, sample

import dvm_graph_fusion as dvm
from dvm_graph_fusion._targets import TARGETS

aten = torch.ops.aten


@pytest.fixture
def in_pieces(monkeypatch):
    """The CPU cuts rows as a GPU does."""
    monkeypatch.setattr(TARGETS["cpu"], "longest_held_row", TARGETS["cuda"].longest_held_row)


def passes_over(fused, x):
    return [launch for launch in fused.launches if launch.geometry.points == x.numel()]


def is_cut(fused, x):
    first = passes_over(fused, x)[0]
    return first.geometry.lane.size <= 8192 and not first.tiling.style.looped


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
@pytest.mark.parametrize(("width", "cuts"), [(32_000, True), (50_257, True), (20_011, False)])
def test_softmax(in_pieces, device, function, width, cuts):
    x = sample((7, width), device=device) * 4
    x[1, : width // 2], x[2], x[3, -1], x[4, 9] = -math.inf, -math.inf, math.nan, math.inf
    x[5], x[6, 17] = torch.finfo(x.dtype).min, 3e38
    fused = check(lambda x: function(x, -1), x)
    assert (len(passes_over(fused, x)) == 2 and is_cut(fused, x)) == cuts


def group_norm(x, weight):
    return F.group_norm(x, 2, weight, weight)


def batch_norm(x, weight):
    return aten._native_batch_norm_legit_functional(
        x, weight, weight, weight, weight, True, 0.1, 1e-5
    )


def layer_norm(x, weight):
    return F.layer_norm(x, x.shape[1:])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [group_norm, batch_norm, layer_norm])
@pytest.mark.parametrize("shape", [(3, 4, 96, 100), (7, 12, 56, 56), (2, 6, 9000)], ids=str)
def test_norms_read_their_input_twice(in_pieces, device, function, shape):
    x, weight = sample(shape, device=device), sample(shape[1], device=device)
    x += torch.linspace(0, 9, x.numel(), device=device).view(shape)
    fused = Fused(function, x, weight)
    exact = function(x.double(), weight.double())
    assert_same(fused(x, weight), exact, check_dtype=False)
    assert len(passes_over(fused, x)) == 2 and is_cut(fused, x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [0.1, 1234.567, -3e30])
def test_a_constant_long_row_has_no_spread(in_pieces, device, value):
    x = torch.full((2, 30_000), value, device=device)
    fused = Fused(lambda x: F.layer_norm(x, x.shape[1:]), x)
    assert not fused(x).any() and is_cut(fused, x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_holds_no_float32_logits(in_pieces, device, route, reduction):
    def loss_of(logits, labels):
        return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction=reduction)

    logits = sample((2, 6, 32_000), torch.bfloat16, device).requires_grad_()
    labels = torch.randint(32_000, (2, 6), device=device)
    labels[1, 3:] = -100
    results = []
    for function in (compiled(loss_of, route), loss_of):
        loss = function(logits, labels)
        results.append([loss, torch.autograd.grad(loss.square().sum(), logits)])
    assert_same(*results)

    assert {"_to_copy", "_log_softmax", "_log_softmax_backward_data"} <= fused_ops()
    plans = [region._machine.last_plan for region in dvm.report().regions]
    large = [a for plan in plans for a in plan.allocations if math.prod(a.shape) >= logits.numel()]
    assert {allocation.dtype for allocation in large} == {torch.bfloat16}


@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("written", ["result", "its data", "input"])
def test_logits_may_be_written_before_the_backward(route, written):
    def loss_of(x, labels):
        logits = x if written == "input" else x * 2
        return F.cross_entropy(logits.float(), labels), logits.detach()

    leaf, labels = sample((8, 300), torch.bfloat16).requires_grad_(), torch.randint(300, (8,))
    gradients = []
    for function in (compiled(loss_of, route), loss_of):
        loss, logits = function(leaf + 1, labels)
        (logits.data if written == "its data" else logits).div_(0.1)
        gradients.append(torch.autograd.grad(loss, leaf))
    assert_same(*gradients)
    assert "_log_softmax_backward_data" in fused_ops()


@pytest.mark.parametrize("device", DEVICES)
def test_two_matrices_rows_share_one_pass(device):
    def divergence(a, b):
        return (a.softmax(-1) * (a.log_softmax(-1) - b.log_softmax(-1))).sum() / len(a)

    a, b = sample((2, 300, 700), device=device)
    assert len(passes_over(check(divergence, a, b), a)) == 1


@pytest.mark.gpu
def test_division_by_a_rows_number_is_exact():
    sizes = torch.tensor([0.0, 1e-45, 1e-38, 1e-20, 1, 1e20, 3e38, math.inf, math.nan])
    divisors = torch.cat([sizes, -sizes, 2 - 2.0 ** -torch.arange(24.0), torch.randn(4000)]).cuda()
    x = torch.randn(len(divisors), 4096, device="cuda")
    x[:, :6] = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 3e38])
    x[:, 6] = divisors

    def quotients(x, divisors):
        return x / divisors[:, None].where(x.nan_to_num().amax(1, keepdim=True) > 0, 1)

    ours, eager = check(quotients, x, divisors, kernels=1)(x, divisors), quotients(x, divisors)
    is_normal = ~eager.isnan() & ((eager.abs() > 2e-38) | (x == 0))
    assert torch.equal(ours.view(torch.int32)[is_normal], eager.view(torch.int32)[is_normal])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("divisor", [7, 0.1, -11.3137])
def test_division_by_a_constant_rounds_as_eagers(device, divisor):
    check(lambda x: x / divisor, sample(5000, device=device), atol=0, rtol=0)
