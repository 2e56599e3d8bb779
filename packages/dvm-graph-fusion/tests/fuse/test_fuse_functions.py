import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from reported import replays, why_not
from support import DEVICES, assert_same, fused_ops, reasons, rehearsed, sample

import dvm_graph_fusion as dvm


def swiglu(gate, up, scale=1.0):
    return F.silu(gate) * up * scale


@pytest.mark.parametrize("device", DEVICES)
def test_new_shapes_dtypes_and_layouts(device):
    for shape, dtype in [((4, 5), torch.float32), ((7, 3), torch.bfloat16), ((), torch.float16)]:
        gate, up = sample(shape, dtype, device), sample(shape, dtype, device)
        fused = dvm.fuse(swiglu)
        for args in ((gate, up), (gate.t(), up.t()), (gate, gate)):
            for _ in range(3):
                before = replays()
                assert_same(fused(*args), swiglu(*args))
            assert replays() == before + 1
    assert fused_ops() == {"silu", "mul"}


def update(x, rate, step, decay=0.999):
    size = rate / (1 - decay**step)
    return x - size * x.tanh()


@torch.no_grad()
def step_in_place(x, rate, step):
    return x.clone().add_(x.sin(), alpha=-rate).lerp_(x, 1 / (step + 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [update, step_in_place])
@pytest.mark.parametrize("with_gradient", [False, True])
def test_changing_numbers_are_not_recorded_each_time(function, with_gradient, device):
    fused, x = dvm.fuse(function), sample((9,), device=device).requires_grad_(with_gradient)
    for step in range(1, 30):
        results = [
            one(x, 0.1 / step, step, *[0.999] * (function is update)) for one in (fused, function)
        ]
        assert_same(*results)
        if results[0].requires_grad:
            assert_same(*[torch.autograd.grad(result.sum(), x) for result in results])
    assert replays() == 26
    assert {"tanh", "sin"} & fused_ops() and "fuse" not in reasons()


def test_a_module_takes_a_changing_number():
    class Scaled(torch.nn.Module):
        def forward(self, x, *, scale):
            return x.exp() * scale

    model, x = dvm.fuse(Scaled()), sample((5,))
    for step in range(10):
        assert_same(model(x, scale=step + 0.5), x.exp() * (step + 0.5))
    assert replays() == 7
    model.register_forward_hook(lambda _, a, named, y: y + (named["scale"] > 15), with_kwargs=True)
    for step in range(10, 20):
        assert_same(model(x, scale=step + 0.5), x.exp() * (step + 0.5) + (step >= 15))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * math.sqrt(n),
        lambda x, n: x + 1 if n > 2 else x - 1,
        lambda x, n: (x * 2).sum(n % 2),
        lambda x, n: x.long() * n,
        lambda x, n: x * (n if isinstance(n, int) else 0),
        lambda x, n: (x * n, n + 1),
        lambda x, n: torch.add(x, 1, alpha=n - 2),
        lambda x, n: x * max(n, 4),
        lambda x, n: x + sum([x] * n),
        lambda x, n: x * (lambda: n > 4)(),
        lambda x, n: x * vars()["n"],
        lambda x, n: x * (m := n + 1) + (m > 5),
    ],
)
def test_numbers_that_python_looks_at(function):
    fused, x = dvm.fuse(function), sample((3, 4))
    for n in [*range(1, 9), 3, 3, 3]:
        assert_same(fused(x, n), function(x, n))


@pytest.mark.parametrize("device", DEVICES)
def test_gradients(device):
    outside = sample((6, 6), device=device).requires_grad_()

    def block(x, weight, unused, *, shift):
        hidden = F.layer_norm(x @ outside, (6,), weight).cumsum(-1)
        hidden += shift
        return {
            "y": F.gelu(hidden) * x.detach(),
            "mask": hidden > 0,
            "loss": hidden.square().mean(),
        }

    args = [sample(size, device=device).requires_grad_() for size in ((5, 6), (6,), (2,))]
    results = []
    for function in (rehearsed(dvm.fuse(block)), block):
        out = function(*args, shift=0.5)
        total = out["y"].t().sin().sum() + out["loss"]
        results.append((out, torch.autograd.grad(total, [*args, outside], allow_unused=True)))
    assert_same(*results)
    assert {"gelu_backward", "native_layer_norm_backward"} <= fused_ops()


@pytest.mark.parametrize("device", DEVICES)
def test_updates_in_place_are_one_kernel_with_no_copy(device):
    def momentum(param, velocity, grad):
        velocity.mul_(0.9).add_(grad)
        return param.sub_(velocity, alpha=0.1)

    ours = [sample((50,), device=device) for _ in range(3)]
    eager, fused = [x.clone() for x in ours], dvm.fuse(momentum)
    for _ in range(3):
        assert fused(*ours) is ours[0]
        momentum(*eager)
    assert_same(ours, eager)
    (region,) = dvm.report().regions
    plan = region._machine.last_plan
    assert (len(plan.launches), [a.donor >= 0 for a in plan.allocations]) == (1, [True, True])

    shared, expected = ours[0], ours[0].clone()
    assert_same(fused(shared, shared, ours[2]), momentum(expected, expected, ours[2]))
    base = sample((60,), device=device)
    twin = base.clone()
    assert_same(fused(base[:50], base[:50], ours[2]), momentum(twin[:50], twin[:50], ours[2]))
    assert "share memory" in why_not()


def test_writes_through_views():
    def function(x):
        y = x * 2
        row = y[0]
        y.add_(1)
        x[1].neg_()
        return row + x[1], torch.tensor([1.0, 2.0]).add_(1)

    ours, fused = sample((2, 3)), dvm.fuse(function)
    eager = ours.clone()
    for _ in range(3):
        assert_same((fused(ours), ours), (function(eager), eager))
    assert replays() == 2


def test_memory_that_a_copy_returned_is_not_reused():
    def function(x, y):
        held = x * 2
        alias = held.view(-1)
        held.copy_(y)
        return alias.exp(), held.cumsum(0)

    args = sample((2, 3)), sample((2, 3))
    assert_same(rehearsed(dvm.fuse(function))(*args), function(*args))
    assert replays() == 2


@pytest.mark.parametrize("device", DEVICES)
def test_random_numbers_are_eagers_from_the_first_call(device):
    def noisy(x):
        return F.dropout(x, 0.5) * 2 + torch.rand_like(x)

    results = []
    for function in (dvm.fuse(noisy), noisy):
        torch.manual_seed(1)
        x = sample((40,), device=device).requires_grad_()
        outputs = [function(x), function(x)]
        results.append((outputs, torch.autograd.grad(sum(outputs).sum(), x)))
    assert_same(*results)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0],
        lambda x: F.dropout(x, 0.5) * (2 if torch.equal(x, x.abs()) else 3),
        lambda x: x[: x[0].long()] * 2,
    ],
)
def test_a_value_that_python_reads_is_a_guard(function, device):
    fused, x = dvm.fuse(function), torch.tensor([1.0, 2.0, 3.0], device=device)
    for seed, sign in enumerate([1, 1, -1, -1, -1, 1, -1]):
        results = []
        for one in (fused, function):
            torch.manual_seed(seed)
            results.append((one(x * sign), torch.rand(1, device=device)))
        assert_same(*results)
    assert replays() == 4


def test_a_value_that_is_always_another_stops_being_recorded():
    fused = dvm.fuse(lambda x: x * x.sum().item())
    for _ in range(200):
        assert_same(fused(x := sample((3,))), x * x.sum().item())
    (tally,) = dvm.report().callables
    assert sum(r.count for r in tally.reasons if r.detail == "it was recorded") <= 6


def test_an_error_for_some_values_is_eagers_and_can_be_caught():
    def lookup(table, count, index):
        count.add_(1)
        noise = torch.rand(())
        try:
            return table[index] + noise
        except IndexError:
            return -table[:1]

    outcomes = []
    for function in (dvm.fuse(lookup), lookup):
        torch.manual_seed(0)
        table, count = torch.arange(4.0), torch.zeros(())
        results = [function(table, count, torch.tensor([n])) for n in (0, 1, 9, 2)]
        outcomes.append((results, count))
    assert_same(*outcomes)
    assert replays() == 2


def test_an_error_that_is_caught_after_a_partial_write():
    def lookup(table, index):
        table[:1].add_(1)
        try:
            with torch.no_grad():
                return table[index]
        except IndexError:
            return -table[:1]

    fused, table = dvm.fuse(lookup), torch.zeros(3)
    assert [fused(table, torch.tensor([n])).item() for n in (0, 0, 9, 0)] == [1, 2, -3, 4]
    assert "may catch" in why_not()


@pytest.mark.parametrize(
    "last",
    [
        *(
            getattr(torch, name)
            for name in ["tanh", "sigmoid", "relu", "exp", "expm1", "sqrt", "rsqrt", "reciprocal"]
        ),
        lambda x: x.softmax(0),
        lambda x: x.log_softmax(0),
    ],
)
def test_a_second_derivative_passes_through_a_results_hook(last):
    def function(x):
        return last(x.sin() + 2)

    outcomes = []
    for one in (rehearsed(dvm.fuse(function)), function):
        y = one(x := torch.arange(3.0).requires_grad_())
        y.register_hook(lambda gradient: gradient / 2)
        (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        outcomes.append((first, torch.autograd.grad(first.square().sum(), x)))
    assert_same(*outcomes)
    assert replays() == 2


def test_an_op_whose_result_is_not_used_still_raises():
    fused = dvm.fuse(lambda x, n: (6 // n, x * 2)[1])
    for n in (1, 2):
        fused(torch.ones(2), torch.tensor([n]))
    assert replays() == 1
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fused(torch.ones(2), torch.tensor([0]))


def test_it_steps_aside_for_other_transforms():
    fused, x = dvm.fuse(swiglu), sample((3, 4))
    assert_same(torch.vmap(fused)(x, x), swiglu(x, x))
    assert_same(torch.compile(fused, backend="eager", fullgraph=True)(x, x), swiglu(x, x))
    assert_same(dvm.fuse(lambda x: x * 2)(x.to_sparse()).to_dense(), x * 2)
    assert "not strided" in why_not()
    assert replays() == 0
    outer = dvm.fuse(lambda x: fused(x, x) + 1)
    for _ in range(2):
        assert_same(outer(x), swiglu(x, x) + 1)
    assert replays() == 1


def test_options_and_bad_arguments():
    dvm.fuse(swiglu, deny="silu")(sample((3,)), sample((3,)))
    assert fused_ops() == {"mul"}
    with pytest.raises(TypeError, match="a module or a function, not int"):
        dvm.fuse(3)
    with pytest.raises(ValueError, match="cuda_graphs"):
        dvm.fuse(swiglu, cuda_graphs="no")
    with pytest.raises(TypeError, match="__wrapped__"):
        dvm.unfuse(dvm.fuse(swiglu))


def test_it_imports_neither_dynamo_nor_inductor():
    script = """
import sys, torch, dvm_graph_fusion as dvm
x = torch.ones(3, requires_grad=True)
dvm.fuse(lambda x: (x * 2).sum())(x).backward()
assert x.grad.tolist() == [2, 2, 2] and dvm.report().regions
nn = torch.nn
model = dvm.fuse(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.GELU()))
for _ in range(3):
    model(torch.randn(4, 3)).sum().backward()
assert dvm.report().callables[-1].replayed == 2
loaded = [name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules]
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)
