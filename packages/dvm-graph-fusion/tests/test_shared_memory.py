"""Inputs that share memory with one that is written, whenever they start to."""

import pytest
import torch
from support import ALL_ROUTES, DEVICES, ROUTES, assert_same, compiled, fused_ops, sample
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import dvm_graph_fusion as dvm


def subtract(a, b):
    return a.copy_(a - b) * 1


def write_then_read(a, b):
    a.add_(1)
    return b * 2


def write_a_row(a, b):
    a[0].mul_(2)
    return a.sum(0) + b


def eager_calls():
    return sum(entry.count for entry in dvm.report().declined if "share memory" in entry.detail)


def agree(run, function, pick, device="cpu"):
    """``pick`` makes the arguments from one block of memory."""
    ours = sample((72, 70), device=device)
    eager = ours.clone()
    assert_same((run(*pick(ours)), ours), (function(*pick(eager)), eager))


def apart(memory):
    return memory[:70].clone(), memory[0].clone()


def side_by_side(memory):
    return memory[:70], memory[70]


def first_row(memory):
    return memory[:70], memory[0]


def last_row(memory):
    return memory[:70], memory[69]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ALL_ROUTES)
@pytest.mark.parametrize("function", [subtract, write_then_read, write_a_row])
def test_only_the_calls_that_overlap_run_eagerly(function, route, device):
    run = compiled(function, route)
    for pick in (apart, first_row, side_by_side, last_row, apart):
        agree(run, function, pick, device)
    rehearsals = 3 if route == "fuse" else 1
    assert (eager_calls(), bool(fused_ops())) == (2 * rehearsals, True)


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_inputs_that_overlap_when_traced_and_not_later(route):
    run = compiled(write_then_read, route)
    for pick in (first_row, last_row, side_by_side, apart):
        agree(run, write_then_read, pick)


@pytest.mark.parametrize("route", ROUTES)
def test_a_cached_graph_is_checked_too(route):
    def function(a, b):
        a.sub_(3)
        return b * 5

    for picks in ((first_row,), (apart,), (apart, last_row), (last_row,)):
        torch.compiler.reset()
        counters["aot_autograd"].clear()
        run = compiled(function, route)
        for pick in picks:
            agree(run, function, pick)
        assert len(picks) == 1 or counters["aot_autograd"]["autograd_cache_hit"] == 1


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_inputs_that_are_only_read_may_overlap(route):
    def function(total, a, b):
        return total.add_(a * b)

    agree(compiled(function, route), function, lambda m: (m[71].clone(), m[0], m[0][:]))
    assert (eager_calls(), "mul" in fused_ops()) == (0, True)


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_an_overlap_that_eager_refuses(route):
    def function(a, b):
        a.add_(b)

    run, memory = compiled(function, route), torch.ones(10)
    run(torch.ones(9), torch.ones(9))
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        run(memory[1:], memory[:-1])
    assert memory.tolist() == [1] * 10


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_a_tensor_that_the_function_reaches_for(route):
    state = torch.zeros(4)

    def function(x):
        state.add_(1)
        return x * 2

    run = dvm.fuse(function) if route == "fuse" else compiled(function, route)
    run(torch.ones(4))
    assert run(state[:]).tolist() == [4] * 4


def test_the_tensors_inside_a_subclass():
    run = compiled(write_then_read, "backend")
    for overlaps in (False, True):
        a = TwoTensor(torch.zeros(3), torch.zeros(3))
        b = TwoTensor(torch.zeros(3), a.b[:] if overlaps else torch.zeros(3))
        assert run(a, b).b.tolist() == [2 * overlaps] * 3
