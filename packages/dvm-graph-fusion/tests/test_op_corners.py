"""The values and shapes at which an activation, a loss or a search is easy to get wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, FLOATS, Fused, assert_same, check, compiled, fused_ops, sample

import dvm_graph_fusion as dvm

aten = torch.ops.aten
on_each_device = pytest.mark.parametrize("device", DEVICES)

BOUNDED = {
    "threshold": lambda bound: lambda x: F.threshold(x, bound, 7.0),
    "threshold_backward": lambda bound: lambda x: aten.threshold_backward(x, x, bound),
    "hardshrink": lambda bound: lambda x: F.hardshrink(x, bound),
    "softshrink": lambda bound: lambda x: F.softshrink(x, bound),
    "softshrink_backward": lambda bound: lambda x: aten.softshrink_backward(x, x, bound),
    "hardtanh_backward": lambda bound: lambda x: aten.hardtanh_backward(x, x, -bound, bound),
}


@on_each_device
@pytest.mark.parametrize("name", BOUNDED)
def test_a_bound_is_rounded_just_where_eager_rounds_it(name, device):
    for dtype in FLOATS:
        for bound in (1.2, 1.3):  # In 16 bits, the first is rounded up and the second down.
            x = torch.tensor([bound, -bound, 0.5, 2.0]).repeat(32).to(device, dtype)
            function = BOUNDED[name](bound)
            assert_same(compiled(function, "fuse")(x), function(x), rtol=0, atol=0)
    assert name in fused_ops()


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hypot_at_every_scale(dtype, device):
    limits = torch.finfo(dtype)
    powers = torch.linspace(math.log2(limits.tiny), math.log2(limits.max) - 1, 200).double()
    sides = powers.exp2().to(device, dtype)
    check(torch.hypot, sides[:, None], -sides, rtol=2 * limits.eps, atol=0)


@on_each_device
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_a_search_finds_the_first_nan_or_the_first_of_equals(dim, dynamic, device):
    def search(x):
        with_values = () if dim is None else (*x.max(dim), *x.min(dim))
        return x.argmax(dim), x.argmin(dim), *with_values

    x = sample((37, 300), torch.int32, device).float()
    x[3], x[:, 5] = -math.inf, math.inf
    with_nans = x.clone()
    with_nans[7::9, 11::50] = math.nan
    for values in (x, with_nans, with_nans.t()):
        check(search, values, dynamic=dynamic)


@on_each_device
def test_a_search_compares_what_eager_would_have_stored(device):
    x = sample((64, 500), torch.bfloat16, device)
    check(lambda x: (x * 0.0625 + 4).argmax(1), x)
    check(lambda x: x.argmax(1), 2**60 + sample((8, 50), torch.int64, device))


@on_each_device
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 7, 3, 4)])
def test_cross_entropy_with_weights_and_any_number_of_classes(shape, reduction, device):
    def loss(scores, labels, weights):
        return F.cross_entropy(scores, labels, weights, ignore_index=2, reduction=reduction)

    def operands(classes):
        dim = min(1, len(shape) - 1)
        scores = sample((*shape[:dim], classes, *shape[dim + 1 :]), device=device)
        labels = torch.randint(classes, shape[:dim] + shape[dim + 1 :]).to(device)
        return scores, labels, sample((classes,), device=device).abs()

    is_one_mean = len(shape) == 1 and reduction == "mean"  # Eager's kernels differ for it.
    fused = check(loss, *operands(7), dynamic=True, left=["nll_loss_forward"] * is_one_mean)
    others = operands(90)
    assert_same(fused(*others), loss(*others))


@on_each_device
def test_cross_entropy_does_not_store_the_log_probabilities(device):
    scores, labels = sample((64, 1000), device=device), torch.randint(1000, (64,)).to(device)
    (region,) = check(lambda x, y: F.cross_entropy(x, y), scores, labels).regions
    plan = region._machine.last_plan
    assert all(math.prod(made.shape) < scores.numel() for made in plan.allocations)


@on_each_device
def test_a_scatter_of_one_element_to_each_row(device):
    def function(x, index, source):
        return x.scatter(1, index, source), x.scatter(-1, index, 3), x.scatter_add(1, index, source)

    index = torch.randint(9, (6, 1)).to(device)
    check(function, sample((6, 9), device=device), index, sample((6, 1), device=device))


@pytest.mark.parametrize("place", [-1, 9, 2**32])
def test_a_label_or_a_place_out_of_range_raises(place):
    x, labels = sample((6, 9)), torch.zeros(6, dtype=torch.int64)
    for function in (lambda x, y: F.nll_loss(x, y), lambda x, y: x.scatter(1, y[:, None], 1.0)):
        fused = check(function, x, labels)
        with pytest.raises(RuntimeError):
            fused(x, torch.tensor([0, 1, 2, place, 4, 5]))


@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("wrong", [-0.01, 1.01, math.nan])
def test_binary_cross_entropy_refuses_what_is_not_a_probability(wrong, route):
    loss = compiled(lambda x, y: F.binary_cross_entropy(x * 1, y), route)
    good = torch.tensor([0.0, 0.25, 1.0])
    assert_same(loss(good, good.flip(0)), F.binary_cross_entropy(good, good.flip(0)))
    assert "binary_cross_entropy" in fused_ops()
    bad = torch.tensor([0.0, wrong, 1.0])
    for operands in ((bad, good), (good, bad)):
        with pytest.raises(RuntimeError):
            loss(*operands)


@on_each_device
def test_a_gaussian_loss_is_fused_apart_from_its_check(device):
    operands = [sample((6, 9), device=device).abs() for _ in range(3)]
    assert_same(compiled(F.gaussian_nll_loss, "fuse")(*operands), F.gaussian_nll_loss(*operands))
    assert {"log", "mean"} <= fused_ops()


@on_each_device
@pytest.mark.parametrize("value", [0.1, 1e150, -3e-200])
def test_a_constant_float64_row_has_no_variance(value, device):
    x = torch.full((3, 1000), value, dtype=torch.float64, device=device)
    variance, mean = Fused(lambda x: torch.var_mean(x, 1), x)(x)
    assert not variance.any()
    assert (mean == value).all()


VALUE_DEPENDENT = {
    "prod": lambda x: x.prod(),
    "prod along a dim": lambda x: x.prod(1).sum(),
    "largest magnitude": lambda x: x.norm(math.inf, 1).sum(),
    "threshold in place": lambda x: F.threshold(x * 2, 1.5, 9.0, inplace=True).sum(),
}


@on_each_device
@pytest.mark.parametrize("name", VALUE_DEPENDENT)
def test_a_replayed_gradient_holds_for_zeros_and_ties_that_its_recording_lacked(name, device):
    function = VALUE_DEPENDENT[name]
    fused = dvm.fuse(function)
    plain = torch.rand(3, 4).to(device) + 0.5
    for x in (plain, plain, plain, plain.round() * (plain > 0.8)):
        x = x.clone().requires_grad_()
        assert_same(*(torch.autograd.grad(each(x), x) for each in (fused, function)))
    assert fused_ops()
