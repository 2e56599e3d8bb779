"""Small programs that a careless replay gets wrong, most of them silently.

A case takes ``fuse``, or the identity, and returns a function that plays one situation.
"""

import dataclasses
import gc
import threading
import weakref

import pytest
import torch
from fuse_outcomes import difference, observe
from reported import replays
from torch import nn
from torch.utils.checkpoint import checkpoint

import dvm_graph_fusion as dvm

CASES = []
REPEATS = 4  # a further situation is recorded at its second sighting


def case(*situations, replayed=True):
    def add(build):
        CASES.append(pytest.param(build, situations or [None], replayed, id=build.__name__))
        return build

    return add


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


@case(1.0, -1.0)
def branch_on_a_value_in_inference_mode(fuse):
    fused = fuse(lambda x: x * 2 if x.sum() > 0 else x * 3)
    return torch.inference_mode()(lambda sign: fused(torch.rand(3) * sign))


@case()
def view_from_a_composite_op_in_inference_mode(fuse):
    @fuse
    def fused(x):
        y = x * 2
        view = torch.einsum("ij->ji", y)
        return view, y + view.cumsum(0).sum()

    return torch.inference_mode()(lambda _: fused(torch.randn(2, 3)))


@case()
def returned_view_sees_a_later_write(fuse):
    @fuse
    def fused(x):
        y = x * 2
        flat = y.view(-1)
        y.add_(1)
        return flat

    return lambda _: fused(torch.randn(1, 2))


@case()
def dataclass_result(fuse):
    @dataclasses.dataclass
    class Result:
        y: torch.Tensor

    fused = fuse(lambda x: Result(x * 2))
    return lambda _: fused(torch.randn(3))


@case("gradient", "no gradient")
def optimizer_reads_gradients(fuse):
    parameters = [nn.Parameter(torch.randn(3)) for _ in range(2)]

    @fuse
    def descend(parameters, rate):
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.sub_(parameter.grad * rate)

    @torch.no_grad()
    def play(situation):
        parameters[0].grad = torch.randn(3)
        parameters[1].grad = torch.randn(3) if situation == "gradient" else None
        descend(parameters, 0.5)
        return parameters

    return play


@case()
def hook_on_a_captured_tensor_runs_once(fuse):
    weight = leaf(3)
    weight.register_hook(lambda gradient: gradient * 10)
    fused = fuse(lambda x: x * weight + 1)

    def play(_):
        weight.grad = None
        fused(torch.randn(3)).sum().backward()
        return weight.grad

    return play


@case(0.1, 0.2, 0.3)
def number_in_a_tensor_literal(fuse):
    fused = fuse(lambda x, share: x * x.new_tensor([share, 1 - share]))
    return lambda share: fused(torch.randn(2), share)


@case(0, 1, 5)
def number_in_a_set(fuse):
    fused = fuse(lambda x, layer: x * 0 if layer in {5, 7} else x * 2)
    return lambda layer: fused(torch.randn(3), layer)


@case(0, 1, 5)
def number_as_a_key(fuse):
    fused = fuse(lambda x, layer: x * {5: 0.5}.get(layer, 2.0))
    return lambda layer: fused(torch.randn(3), layer)


@case(2, 3, 3.0)
def type_of_a_number(fuse):
    fused = fuse(lambda x, n: x * n if isinstance(n, float) else x + n)
    return lambda n: fused(torch.randn(3), n)


@case(1, 2, 2**60 + 1)
def varying_integer_stays_exact(fuse):
    fused = fuse(lambda ids, n: ids == n)
    return lambda n: fused(torch.arange(2**60, 2**60 + 3), n)


def rebinding(fuse, use):
    """The situation is the value of a variable in the function's closure."""
    variable = None
    fused = fuse(lambda x: use(variable, x) * 1)

    def play(value):
        nonlocal variable
        variable = value
        return fused(torch.randn(8))

    return play


@case(torch.relu, torch.tanh)
def rebound_function(fuse):
    return rebinding(fuse, lambda activation, x: activation(x))


@case(nn.ReLU(), nn.Tanh())
def rebound_module(fuse):
    return rebinding(fuse, lambda activation, x: activation(x))


@case((2.0, 1.0), (3.0, -1.0))
def rebound_tuple(fuse):
    return rebinding(fuse, lambda pair, x: x * pair[0] + pair[1])


@case(2.0, 3.0, replayed=False)  # NumPy is not known to be pure
def rebound_numpy_float(fuse):
    numpy, play = pytest.importorskip("numpy"), rebinding(fuse, lambda scale, x: x * scale)
    return lambda scale: play(numpy.float64(scale))


@case()
def no_grad_inside(fuse):
    @fuse
    def target(x):
        with torch.no_grad():
            return x.sort(0)[0]

    def play(_):
        y = target(x := leaf(3))
        (y * x).sum().backward()
        return y, x.grad

    return play


@case()
def autocast_turned_off_inside(fuse):
    @fuse
    def fused(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    return torch.autocast("cpu")(lambda _: fused(torch.randn(2, 2)))


@case()
def second_derivative(fuse):
    fused = fuse(lambda x: (x**3).sum())
    return lambda _: torch.autograd.functional.hessian(fused, torch.randn(2))


@case()
def gradient_penalty(fuse):
    fused = fuse(lambda x: (x**3).sum())

    def play(_):
        y = fused(x := leaf(3))
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        (y + slope.square().sum()).backward()
        return y, x.grad

    return play


@case(replayed=False)
def gradient_through_a_write_to_an_argument(fuse):
    @fuse
    def accumulate(total, x):
        total.add_(x * 2)

    def play(_):
        accumulate(total := torch.zeros(3), x := leaf(3))
        (total + x).sum().backward()
        return total, x.grad

    return play


@case()
def unused_result_with_an_infinite_slope(fuse):
    fused = fuse(lambda x: (x * 2, x.sqrt()))

    def play(_):
        x = torch.zeros(3, requires_grad=True)
        fused(x)[0].sum().backward()
        return x.grad

    return play


@case("apart", "overlapping", replayed=False)
def write_to_overlapping_arguments(fuse):
    @fuse
    def subtract(a, b):
        a.view(-1).sum()
        a.copy_(a - b)

    def play(situation):
        x = torch.randn(70, 70)
        subtract(x, x[0] if situation == "overlapping" else x[0].clone())
        return x

    return play


@case(replayed=False)
def sparse_tensor_keeps_its_values(fuse):
    @fuse
    def fused(x):
        values = x * 2
        sparse = torch.sparse_coo_tensor(torch.arange(2)[None], values, (2,), check_invariants=True)
        other = values + sparse.to_dense().cumsum(0)
        return sparse.to_dense(), other

    return lambda _: fused(torch.randn(2))


def with_gradient(function, *shape):
    def play(_):
        y = function(x := leaf(*shape))
        y.sum().backward()
        return y, x.grad

    return play


@case(replayed=False)
def checkpoint_inside_draws_the_same_noise(fuse):
    fused = fuse(lambda x: checkpoint(lambda y: y * torch.rand_like(y), x, use_reentrant=False))
    return with_gradient(fused, 4)


@case("plain", "checkpoint", replayed=False)
def checkpoint_outside(fuse):
    fused = fuse(lambda y: y.sin() * y)
    ways = {"plain": fused, "checkpoint": lambda x: checkpoint(fused, x, use_reentrant=False)}
    return lambda way: with_gradient(ways[way], 4)(None)


@case(replayed=False)
def generator_made_inside(fuse):
    fused = fuse(lambda x: x + torch.randn(2, generator=torch.Generator().manual_seed(5)))
    return lambda _: fused(torch.randn(2))


@case("same", "other", "view")
def identity_of_arguments(fuse):
    fused = fuse(lambda q, k: q * 2 if q is k else q * 3)

    def play(situation):
        x = torch.randn(3)
        return fused(x, {"same": x, "other": x.clone(), "view": x.view(3)}[situation])

    return play


@case(replayed=False)
def another_thread_draws_during_the_call(fuse):
    started, finished = threading.Event(), threading.Event()

    @fuse
    def fused(x):
        y = x + torch.rand(1)
        started.set()
        assert finished.wait(20)
        return y

    def draw(draws):
        if started.wait(20):
            draws.append(torch.rand(4))
        finished.set()

    def play(_):
        started.clear()
        finished.clear()
        (thread := threading.Thread(target=draw, args=[draws := []])).start()
        y = fused(torch.ones(1))
        thread.join()
        return y, draws, torch.rand(4)

    return play


@case()
def step_decorated_with_no_grad(fuse):
    parameter = nn.Parameter(torch.randn(3))

    @fuse
    @torch.no_grad()
    def step(parameter, gradient):
        parameter.sub_(gradient * 0.1)

    return lambda _: (step(parameter, torch.randn(3)), parameter)


@case()
def write_makes_a_division_valid(fuse):
    @fuse
    def mean(count, total):
        count.add_(1)
        return total // count

    return lambda _: (mean(count := torch.tensor([0]), torch.randint(1, 9, (1,))), count)


@case()
def write_makes_an_index_valid(fuse):
    @fuse
    def pick(x, index):
        index.clamp_(max=2)
        return x[index] * 2

    return lambda _: (pick(torch.randn(3), index := torch.tensor([1, 7])), index)


@case()
def lstm(fuse):
    layer = nn.LSTM(5, 5)
    play = with_gradient(fuse(lambda x: layer(x)[0] * 2), 3, 2, 5)
    return lambda _: (play(None), [parameter.grad for parameter in layer.parameters()])


@case(False, True, replayed=False)
def anomaly_mode(fuse):
    play = with_gradient(fuse(lambda x: x.sin() * 2), 2)

    def in_mode(is_on):
        with torch.autograd.set_detect_anomaly(is_on):
            return play(None)

    return in_mode


@case()
def write_to_a_result_that_is_a_view(fuse):
    fused = fuse(lambda x: (x * 2).view(-1))
    return with_gradient(lambda x: fused(x).relu_(), 2, 3)


def play_all(build, fuse, situations):
    """For each call: what could be seen after it, and whether it was replayed."""
    torch.manual_seed(0)
    play = build(fuse)
    for situation in situations:
        before = replays()
        result = play(situation)
        yield observe(result=result, random_state=torch.get_rng_state()), replays() > before


@pytest.mark.parametrize(("build", "situations", "replayed"), CASES)
def test_every_call_agrees_with_eager(build, situations, replayed):
    # Each situation until it is recorded, then all in turn.
    order = [situation for situation in situations for _ in range(REPEATS)] + [*situations]
    expected = [record for record, _ in play_all(build, lambda function: function, order)]
    for call, (record, was_replayed) in enumerate(play_all(build, dvm.fuse, order)):
        where = f"call {call}, with {order[call]}"
        assert not (message := difference(record, expected[call], 1e-5)), f"{where}: {message}"
        if replayed and call >= REPEATS * len(situations):
            assert was_replayed, f"{where}: {dvm.report().callables}"


def test_a_rebound_tensor_is_an_input_and_old_ones_are_freed():
    state = expected = torch.zeros(8)
    fused, states = dvm.fuse(lambda x: state * 0.9 + x), []
    for _ in range(300):
        x = torch.randn(8)
        state, expected = fused(x), expected * 0.9 + x
        torch.testing.assert_close(state, expected)
        states.append(weakref.ref(state))
    gc.collect()
    assert sum(reference() is not None for reference in states) < 5
    assert replays() >= 295
