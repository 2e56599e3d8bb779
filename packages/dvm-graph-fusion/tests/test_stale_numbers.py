"""No Python number is kept from an earlier call, a cached graph or a CUDA graph."""

import math
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ALL_ROUTES, DEVICES, ROUTES, assert_same, compiled, fused_ops, reasons, sample
from torch._dynamo.utils import counters

import dvm_graph_fusion as dvm

FUNCTIONS = {
    "operand and scalar": lambda x, a: torch.where(x > a, x, a),
    "learning rate": lambda x, a: (x * (1 - a * 0.1)).add(x.sign(), alpha=-a),
    "scaled operand": lambda x, a: torch.add(x, a, alpha=3).sub(a, alpha=2),
    "clamp": lambda x, a: (x * a).clamp(max=a),
    "slope": lambda x, a: F.leaky_relu(x * a, a),
    "function of it": lambda x, a: x * a + math.sqrt(a),
    "branch": lambda x, a: x * a if a > 0.2 else x + a,
    "literal": lambda x, a: x[:2] * a * x.new_tensor([a, 1 - a]),
}
VALUES = (0.5, 0.3, 0.1, 0.25)


def cache_hits():
    return counters["aot_autograd"].pop("autograd_cache_hit", 0)


@pytest.mark.parametrize("route", ALL_ROUTES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_float_that_changes(name, route):
    function, x = FUNCTIONS[name], torch.linspace(-1, 2, 9)
    run = compiled(function, route)
    for value in VALUES:
        assert_same(run(x, value), function(x, value))
    assert fused_ops()


@pytest.mark.parametrize("route", ALL_ROUTES)
@pytest.mark.parametrize("values", [(0.0, -0.0, 0.0), (0.5, 0.0, -0.0)], ids=["constant", "symbol"])
@pytest.mark.parametrize(
    "function",
    [lambda x, pair: 1 / (x * pair[1]), lambda x, pair: x / torch.full_like(x, pair[1])],
    ids=["operand", "baked in"],
)
def test_a_zero_that_changes_its_sign(function, values, route):
    x, run = torch.tensor([1.0, -2.0]), compiled(function, route)
    for value in values:
        assert_same(run(x, (1, value)), function(x, (1, value)))
    assert fused_ops()


NOT_QUITE_NUMBERS = {
    "float64 tensor": lambda n: torch.tensor(n / 10, dtype=torch.float64),
    "NumPy float": lambda n: np.float64(n / 10),
    "int64 tensor": torch.tensor,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", NOT_QUITE_NUMBERS)
@pytest.mark.parametrize(
    "function",
    [lambda x, a: x.add(x.sin(), alpha=a), lambda x, a: F.elu(x.sin(), a.item())],
    ids=["as a Scalar", "item"],
)
def test_a_tensor_that_is_read_as_a_number(function, kind, route):
    x = torch.linspace(-1, 2, 9)
    # The second start finds whatever the first has cached.
    for values in ((5, 3), (2,)):
        torch.compiler.reset()
        run = compiled(function, route, fullgraph=True)
        for value in map(NOT_QUITE_NUMBERS[kind], values):
            assert_same(run(x, value), function(x, value))
    assert "sin" in fused_ops()


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_a_float_that_changes_in_a_backward(route):
    function, x = FUNCTIONS["clamp"], torch.linspace(-1, 2, 9).requires_grad_()
    run = compiled(function, route)
    for value in VALUES:
        assert_same(*(torch.autograd.grad(f(x, value).sum(), x) for f in (run, function)))
    assert fused_ops()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_only_a_graph_that_holds_for_every_float_is_cached(route, needs_grad):
    x = sample((11,)).requires_grad_(needs_grad)

    def second_start_hits(function):
        for value in VALUES[:2]:
            torch.compiler.reset()
            cache_hits()
            assert_same(compiled(function, route, dynamic=True)(x, value), function(x, value))
        return cache_hits()

    assert second_start_hits(lambda x, a: (x * a - a / 3).tanh()) == 1
    assert second_start_hits(FUNCTIONS["operand and scalar"]) == 0


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x, n: x * 0 if n in {5, 7} else x * 2, (0, 1, 5)),
        (lambda x, n: x * {5: 0.0}.get(n, 2.0), (0, 1, 5)),
        (lambda x, n: x * (n if isinstance(n, float) and n > 2 else 1), (0.0, 1.0, 5.0)),
        (lambda x, n: x * (0 if type(n) is float and n > 2 else 1), (0.0, 1.0, 5.0)),
        (lambda x, n: x * len(f"{n}"), (1, 2, 100)),
        (lambda x, n: x.long() + 2**60 == n, (1, 2, 2**60 + 1)),
        (lambda x, n: x * 2**n, (1, 2, -1)),
        (lambda x, n: x * n**0.5, (4.0, 9.0, -1.0)),
        (lambda x, n: x[0] * n, (0.1, 0.2, 0.3)),
    ],
)
def test_fuse_takes_no_number_for_another(function, values):
    fused, x = compiled(function, "fuse"), torch.arange(3.0)
    for value in values:
        assert_same(fused(x, value), function(x, value))


def test_fuse_raises_pythons_own_error_for_a_later_number():
    fused, x = dvm.fuse(lambda x, n: x * (1 / n)), torch.ones(3)
    for n in (1.0, 2.0, 3.0, 4.0):
        fused(x, n)
    assert dvm.report().callables[-1].replayed == 1
    with pytest.raises(ZeroDivisionError):
        fused(x, 0.0)


RATE = 0.5


def scaled(x):
    return x * RATE


def test_fuse_sees_the_numbers_that_a_function_reaches_for(monkeypatch):
    class Schedule:
        __slots__ = ("step",)
        decay = 0.5

        @property
        def rate(self):
            return self.decay**self.step

    config, history, schedule = types.SimpleNamespace(rate=0.5), [1.0], Schedule()
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.5)
    activation, schedule.step = torch.nn.LeakyReLU(0.1), 1

    def function(x):
        rates = [group["lr"] for group in optimizer.param_groups]
        return activation(scaled(x)) * config.rate * rates[0] * sum(history) * schedule.rate

    changes = [
        lambda: setattr(config, "rate", 0.25),
        lambda: optimizer.param_groups[0].update(lr=3.0),
        lambda: history.append(2.0),
        lambda: monkeypatch.setitem(globals(), "RATE", 7.0),
        lambda: setattr(activation, "negative_slope", 0.3),
        lambda: setattr(schedule, "step", 3),
        lambda: setattr(Schedule, "decay", 0.9),
    ]
    fused, x = dvm.fuse(function), torch.tensor([-1.0, 2.0])
    for change in changes:
        for _ in range(40):
            fused(x)
        change()
        assert_same(fused(x), function(x))
    assert "mul" in fused_ops()
    assert dvm.report().callables[-1].replayed > 200


def test_fuse_runs_eagerly_what_it_cannot_watch():
    table = [1.0] * 300_000
    fused, x = dvm.fuse(lambda x: x * table[-1]), torch.ones(2)
    fused(x)
    table[-1] = 2.0
    assert_same(fused(x), x * 2)
    assert "too many objects" in str(reasons())


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [float, int, torch.tensor], ids=["float", "int", "CPU tensor"])
def test_a_cuda_graph_keeps_no_number(route, make):
    def function(x, rate):
        return (x * rate + 1).tanh().cumsum(0) * rate

    run, x = compiled(function, route, mode="reduce-overhead"), sample((50,), device="cuda")
    for value in (2, 3, 4, 4, 4, 5, 6, 4, 7):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(run(x, make(value)), function(x, make(value)))
    assert "mul" in fused_ops()


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_is_told_not_to_capture_a_region_that_reads_a_number(device):
    def function(x, rate):
        return (x * rate).cumsum(0).exp()

    x, rate = sample((5,), device=device), torch.tensor(0.5, dtype=torch.float64)
    run = compiled(function, "inductor")
    run(x, rate)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same(run(x, rate), function(x, rate))
    called = [event.name for event in profile.events() if event.name.startswith("dvm::")]
    assert called == ["dvm::region_with_numbers", "dvm::region"]
    assert torch.Tag.cudagraph_unsafe in torch.ops.dvm.region_with_numbers.default.tags
