"""Means and variances at their hardest, and eager's habits with numbers and dtypes."""

import operator

import pytest
import torch
import torch.nn.functional as F
from support import (
    ALL_ROUTES,
    DEVICES,
    ROUTES,
    Fused,
    assert_same,
    check,
    compiled,
    fused_ops,
    reasons,
    sample,
)

import dvm_graph_fusion as dvm

aten = torch.ops.aten

SHAPES = [(3, 7), (2, 768), (2, 70_001), (40, 33, 9)]
SPREADS = {
    "std": lambda x: x.std(1),
    "var": lambda x: x.var(1, correction=0),
    "var_mean": lambda x: torch.var_mean(x, 1),
    "std of all": lambda x: x.std(),
}
NORMS = {
    "layer": lambda x: aten.native_layer_norm(x, x.shape[1:], None, None, 1e-12)[0],
    "group": lambda x: F.group_norm(x.reshape(len(x), 1, -1), 1, eps=1e-12),
    "batch": lambda x: aten._native_batch_norm_legit_functional(
        x.transpose(0, 1), None, None, x.new_zeros(len(x)), x.new_ones(len(x)), True, 0.1, 1e-12
    )[0],
}


def fused(function, x):
    run = Fused(function, x)
    assert run.left == []
    return run


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_constant_row_has_no_spread(machine, shape):
    x = torch.empty(shape, device=machine)
    var_mean, std = fused(SPREADS["var_mean"], x), fused(SPREADS["std of all"], x)
    for value in (0.1, -3.3, 1e-30, 7.7e11, 1e30, -3e38):
        variance, mean = var_mean(x.fill_(value))
        assert not variance.any()
        assert not std(x).any()
        assert torch.equal(mean, x[:, 0])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_a_constant_row_is_normalised_to_zeros(machine, name, shape):
    x = torch.empty(shape, device=machine)
    run = fused(NORMS[name], x)
    for value in (0.1, -3.3, 1e-30, 7.7e11, 1e30, -3e38):
        assert not run(x.fill_(value)).any()


@pytest.mark.parametrize("width", [7, 768, 8191, 8193, 65_535, 70_001])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_constant_16_bit_row_is_normalised_to_zeros(machine, dtype, width):
    limits = torch.finfo(dtype)
    values = [0.1, -3.3, 2 - limits.eps, limits.tiny * 1.3, limits.tiny / 3, -limits.max]
    x = torch.tensor(values).to(machine, dtype)[:, None].repeat(1, width)
    for function in (NORMS["layer"], lambda x: NORMS["layer"](x * 0.7)):
        assert not fused(function, x)(x).any()


def test_a_long_constant_16_bit_row_less_its_mean_is_zero(machine):
    x = torch.tensor([[0.1], [3.3], [1.99], [777.0]]).to(machine, torch.bfloat16).repeat(1, 100_003)
    assert not fused(lambda x: x - x.mean(1, keepdim=True), x)(x).any()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", SPREADS)
def test_the_spread_at_every_scale_and_offset(machine, name, shape):
    noise = sample(shape, device=machine).clamp(-3, 3)
    run = fused(SPREADS[name], noise)
    rows = [noise * 1e-12, noise, noise * 1e15, 1000 + noise * 1e-3, 1e30 + noise * 1e25]
    if machine == "cpu":  # On CUDA these squares are out of range in eager too.
        rows += [noise * scale for scale in (1e-37, 1e-25, 1e18, 1e27, 1e38)]
    for x in (*rows, noise.relu() ** 30):
        ours, exact = run(x), SPREADS[name](x.double())
        if name == "var_mean":
            assert ((ours[1] - exact[1]).abs() <= 2e-7 * x.abs().amax(1)).all()
            ours, exact = ours[0], exact[0]
        assert_same(ours, exact.float(), rtol=2e-6, atol=1e-44)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_of_a_row_with_a_large_offset(machine, name):
    x = 1000 + sample((4, 5000), device=machine) * 1e-2
    # The mean is a float32, so it can be half an ulp off: 3e-5 here.
    assert (fused(NORMS[name], x)(x) - NORMS[name](x.double())).abs().max() < 3.2e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [((3, 60_000), 1), ((2, 3_000_000), 1), ((3_000_000, 3), 0), ((40_000, 24), 0), ((2**24,), 0)],
    ids=str,
)
def test_the_error_of_a_mean_does_not_grow_with_its_length(device, shape, dims):
    x = torch.full(shape, 0.1, device=device)
    assert (fused(lambda x: x.mean(dims), x)(x) / 0.1 - 1).abs().max() < 1e-6


def test_a_long_sum_keeps_infinities_and_nans(machine):
    x = torch.ones(3, 50_000, device=machine)
    x[0, 5], x[1, 9], x[2, 7], x[2, -1] = torch.inf, torch.nan, torch.inf, -torch.inf
    for layout in (x, x.t().contiguous().t()):
        assert_same(fused(lambda x: x.sum(1), layout)(layout), x.sum(1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ALL_ROUTES)
def test_constant_and_extreme_rows_through_every_way_in(route, device):
    def function(rows, small, large):
        return F.layer_norm(rows, (768,), eps=1e-12), small.std(1).sum(), large.std()

    rows, large = torch.full((2, 768), 3.3), torch.tensor([1e20, -1e20])
    small = torch.full((2, 7), 0.1, device=device, requires_grad=True)
    normal, loss, spread = compiled(function, route)(rows.to(device), small, large.to(device))
    (gradient,) = torch.autograd.grad(loss, small)
    assert (normal.any().item(), gradient.any().item()) == (False, False)
    assert_same(spread, large.to(device).std())


def test_flushing_subnormals_leaves_float16_alone(machine):
    x = torch.full((22,), 1e-5, device=machine).half()
    run = fused(lambda x: x.float() * 1e5, x)
    torch.set_flush_denormal(True)
    try:
        assert_same(run(x), x.float() * 1e5)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ALL_ROUTES)
def test_numbers_are_rounded_and_zeros_signed_as_in_eager(route, device):
    def function(x, zeros, number):
        return x + 1.3 == 0, x + number, x * number, 1 / zeros.relu()

    x = torch.tensor([-1.3, 0.7] * 20, dtype=torch.bfloat16, device=device)
    run, zeros = compiled(function, route), torch.full((40,), -0.0, device=device)
    for number in (0.1, 0.7, 1.3):
        assert_same(run(x, zeros, number), function(x, zeros, number), rtol=0, atol=0)
    assert {"add", "mul"} <= fused_ops()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduce", [torch.sum, torch.nansum, torch.mean])
@pytest.mark.parametrize("shape", [(), (5, 1), (5, 2)], ids=str)
def test_a_sum_of_negative_zeros_is_positive(device, reduce, shape):
    check(lambda x: 1 / reduce(x * 2, -1), torch.full(shape, -0.0, device=device))


REFUSED = {
    "bool subtraction": lambda x: 1 - (x > 0),
    "bitwise floats": lambda x: x & x,
    "bias dtype": lambda x: F.linear(x, x, x[0].bfloat16()).relu(),
    "float alpha": lambda x: x.long().add(x.long(), alpha=0.5),
    "fill overflow": lambda x: x.half().clamp(max=1e9).masked_fill(x > 0, -1e9),
    "bool relu": lambda x: (x > 0).relu(),
    "norm dtypes": lambda x: F.layer_norm(x, (4,), x[0].bfloat16()),
    "softmax of bools": lambda x: (x > 0).softmax(0),
    "gelu of integers": lambda x: F.gelu(x.long()),
    "floats written to integers": lambda x: x.long().mul_(x / 2),
    "integers divided in place": lambda x: operator.itruediv(x.long(), 2),
    "a shifted operand": lambda x: (y := x * 2)[1:].add_(y[:-1]),
    "a transposed operand": lambda x: (y := x * 2).add_(y.t()),
    "a shifted assignment": lambda x: operator.setitem(y := x.mul_(2), slice(1, None), y[:-1]),
    "an expanded target": lambda x: (x[0] * 2).expand(4, 4).add_(x),
    "a shifted out": lambda x: torch.add((y := x * 2)[:-1], 1, out=y[1:]),
    "a shifted keyword": lambda x: (y := x * 2)[1:].add_(other=y[:-1]),
    "a shifted list": lambda x: torch._foreach_add_([(y := x.mul_(2))[1:]], [y[:-1]]),
    "a float written to a list of integers": lambda x: torch._foreach_mul_([x.long()], 0.5),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ALL_ROUTES)
@pytest.mark.parametrize("name", REFUSED)
def test_what_eager_refuses_is_refused(name, route, device):
    if (name, device) == ("a shifted list", "cuda"):
        pytest.skip("eager's CUDA kernel for lists does not look for overlaps")
    x = torch.ones(4, 4, device=device)
    for function in (REFUSED[name], compiled(REFUSED[name], route)):
        with pytest.raises(RuntimeError):
            function(x)


WRITES = {
    "zero_": torch.Tensor.zero_,
    "assignment": lambda rows: operator.setitem(rows, 2, 5),
    "one row": lambda rows: rows[1].fill_(0.1),
    "a flag": lambda rows: F.hardtanh(rows[1], inplace=True),
    "a list": lambda rows: torch._foreach_zero_([rows[1]]),
    "out": lambda rows: torch.sign(rows[0].clone(), out=rows[1]),
    "an overload": lambda rows: aten.fill_.Scalar(rows, 0.1),
    "one of several views": lambda rows: rows.unbind()[1].fill_(0.1),
    "a view by keyword": lambda rows: torch.select(input=rows, dim=0, index=1).fill_(0.1),
}


@pytest.mark.parametrize("route", ALL_ROUTES)
@pytest.mark.parametrize(
    ("name", "repeat"),
    [(name, lambda x: x.expand(3, 4)) for name in WRITES]
    + [("one row", lambda x: x.unfold(0, 2, 1))],
    ids=[*WRITES, "windows"],
)
def test_a_write_through_a_view_that_repeats_elements(name, repeat, route):
    write = WRITES[name]

    def function(x):
        doubled = x * 2
        write(repeat(doubled))
        return doubled + 1

    x = torch.tensor([1.0, 1e9, torch.inf, -3.0])
    assert_same(compiled(function, route)(x), function(x))


@pytest.mark.parametrize("route", ROUTES)
def test_writes_and_dtypes_that_eager_takes_are_fused(route):
    def function(x):
        y, counts = x * 2, x.long()
        y[:2].add_(y[2:])
        y[:, 1:].mul_(y[:, :1].clone())
        y.mul_(y)
        y[0] = y[1]
        y[:1] = y[0]
        counts += counts.int() ** 2
        counts[:3].clone().add_(counts[0]).t_()
        return y.view(1, 16).squeeze_(), counts.mul_(x > 0), x.half().masked_fill(x > 0, -6e4)

    x = sample((4, 4))
    assert_same(compiled(function, route)(x), function(x))
    assert "mul" in fused_ops()
    assert "graph" not in reasons()


def test_a_cpu_norm_with_float32_parameters_is_fused():
    norm, x = torch.nn.LayerNorm(8), sample((4, 8), torch.bfloat16).requires_grad_()
    torch.compile(norm, backend="dvm")(x).sum().backward()
    assert {"native_layer_norm", "native_layer_norm_backward"} <= fused_ops()
    assert not dvm.report().declined


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32], ids=str)
def test_a_narrow_integer_sum_wraps_before_it_is_used(machine, dtype):
    def function(x):
        return x.sum(1, dtype=dtype).float()

    x = torch.full((3, 70), torch.iinfo(dtype).max, dtype=dtype, device=machine)
    assert torch.equal(fused(function, x)(x), function(x))
