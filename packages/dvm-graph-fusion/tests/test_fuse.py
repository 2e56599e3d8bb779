import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, assert_same, fused_ops, reasons, sample

import dvm_graph_fusion as dvm
from dvm_graph_fusion._routes.fuse import function as fuse_module


def swiglu(gate, up, scale=1.0):
    return F.silu(gate) * up * scale


def counted(function):
    """The fused function, and a list that grows each time that it is recorded."""
    runs = []

    def wrapper(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return dvm.fuse(wrapper), runs


@pytest.mark.parametrize("device", DEVICES)
def test_new_shapes_dtypes_and_layouts(device):
    fused, runs = counted(swiglu)
    for shape, dtype in [((4, 5), torch.float32), ((7, 3), torch.bfloat16), ((), torch.float16)]:
        gate, up = sample(shape, dtype, device), sample(shape, dtype, device)
        for args in ((gate, up), (gate, up), (gate.t(), up.t()), (gate, gate)):
            assert_same(fused(*args), swiglu(*args))
    assert len(runs) == 5
    assert fused_ops() == {"silu", "mul"}


@pytest.mark.parametrize("device", DEVICES)
def test_changing_numbers_are_not_recorded_each_time(device):
    def update(x, rate, step):
        return x - rate / (1 - 0.999**step) * x.tanh()

    fused, runs = counted(update)
    x = sample((9,), device=device)
    for step in range(1, 30):
        assert_same(fused(x, 0.1 / step, step), update(x, 0.1 / step, step))
    assert len(runs) == 3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * math.sqrt(n),
        lambda x, n: x + 1 if n > 2 else x - 1,
        lambda x, n: (x * 2).sum(n % 2),
        lambda x, n: x.long() * n,
        lambda x, n: x * (n if isinstance(n, int) else 0),
        lambda x, n: (x * n, n + 1),
        lambda x, n: torch.add(x, x, alpha=n),
    ],
)
def test_numbers_that_python_looks_at(function):
    fused, x = dvm.fuse(function), sample((3, 4))
    for n in range(1, 6):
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
    for function in (dvm.fuse(block), block):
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
    assert "share memory" in str(dvm.report())


def test_writes_through_views():
    def function(x):
        y = x * 2
        row = y[0]
        y.add_(1)
        x[1].neg_()
        return row + x[1], torch.tensor([1.0, 2.0]).add_(1)

    ours, fused = sample((2, 3)), dvm.fuse(function)
    eager = ours.clone()
    for _ in range(2):
        assert_same((fused(ours), ours), (function(eager), eager))


def test_memory_that_a_copy_returned_is_not_reused():
    def function(x, y):
        held = x * 2
        alias = held.view(-1)
        held.copy_(y)
        return alias.exp(), held.cumsum(0)

    args = sample((2, 3)), sample((2, 3))
    assert_same(dvm.fuse(function)(*args), function(*args))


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


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.sum() > 0 else x,
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
    ],
)
def test_depending_on_values_is_a_clear_error(function):
    with pytest.raises(RuntimeError, match="must not branch on a tensor's values"):
        dvm.fuse(function)(sample((4,)))


def test_rebinding_a_free_variable_is_seen():
    scale, shift = 2.0, sample((3,))
    fused, x = dvm.fuse(lambda x: x * scale + shift), sample((3,))
    fused(x)
    scale, shift = 3.0, sample((3,))
    assert_same(fused(x), x * scale + shift)
    shift.add_(1)
    assert_same(fused(x), x * scale + shift)


def test_it_steps_aside_for_other_transforms():
    fused, x = dvm.fuse(swiglu), sample((3, 4))
    assert_same(torch.vmap(fused)(x, x), swiglu(x, x))
    assert_same(torch.compile(fused, backend="eager", fullgraph=True)(x, x), swiglu(x, x))
    assert_same(dvm.fuse(lambda x: x * 2)(x.to_sparse()).to_dense(), x * 2)
    assert "without plain memory" in str(reasons())
    assert_same(dvm.fuse(lambda x: fused(x, x) + 1)(x), swiglu(x, x) + 1)
    with pytest.raises(TypeError, match="plain function"):
        dvm.fuse(torch.nn.ReLU())


def test_its_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(fuse_module, "MAX_SIGNATURES", 2)
    fused, runs = counted(torch.exp)
    for size in (1, 2, 3, 3, 1):
        fused(sample((size,)))
    assert len(runs) == 4


def test_it_imports_neither_dynamo_nor_inductor():
    script = """
import sys, torch, dvm_graph_fusion as dvm
x = torch.ones(3, requires_grad=True)
dvm.fuse(lambda x: (x * 2).sum())(x).backward()
assert x.grad.tolist() == [2, 2, 2] and dvm.report().regions
loaded = [name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules]
assert not loaded, loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)
