"""Which nodes share a region."""

import sys

import torch
from support import Fused, assert_same, check, sample

from dvm_graph_fusion._frontend import rewrite
from dvm_graph_fusion._frontend.partition import partition_nodes


def ops(fused):
    return [[op.split(".")[1] for op in region.ops] for region in fused.regions]


def test_unconnected_work_is_not_one_region():
    fused = check(lambda a, b: (a.exp() + 1, b.sin() * 2), sample((5,)), sample((5,)))
    assert ops(fused) == [["exp", "add"], ["sin", "mul"]]


def test_work_on_the_same_input_is_lifted_into_one_kernel():
    def function(x):
        return x.exp().cumsum(0), x.sin()

    assert ops(check(function, sample((50,)), left=["cumsum"], kernels=1)) == [["exp", "sin"]]


def test_a_widening_cast_is_repeated_and_not_stored():
    def function(x):
        wide = x.float()
        return (wide * 2).cumsum(0) + wide

    fused = check(function, sample((5,), torch.bfloat16), left=["cumsum"])
    assert ops(fused) == [["_to_copy", "mul"], ["_to_copy", "add"]]
    assert [len(program.outputs) for program in fused.programs] == [1, 1]


def test_nothing_moves_across_a_mutation():
    def function(x):
        before = x * 2
        x.index_fill_(0, torch.tensor([0]), 7.0)
        return before + x

    ours, eager = torch.ones(3), torch.ones(3)
    fused = Fused(function, ours, functional=False)
    assert_same(fused(ours), function(eager))
    assert ops(fused) == [["mul"], ["add"]]


def test_a_dead_input_is_reused_and_a_live_one_is_not():
    def function(table, ids):
        dead, live = (
            torch.nn.functional.embedding(n, table) for n in (ids, ids.argsort(descending=True))
        )
        return (live * dead).cumsum(0), live

    left = ["sort", "embedding", "embedding", "cumsum"]
    fused = check(function, sample((9, 4)), torch.arange(6), left=left, deny=["embedding"])
    assert fused.programs[0].donated == (1,)
    assert [a.donor for a in fused.regions[0]._machine.last_plan.allocations] == [1]


def alternating(steps):
    def function(x):
        for _ in range(steps):
            x = (x + 1).cumsum(0)
        return x

    return function


def test_a_long_alternating_chain():
    fused = Fused(alternating(3000), torch.zeros(1))
    assert fused(torch.zeros(1)).tolist() == [3000]
    assert len(fused.programs) == 3000


def test_partitioning_work_is_linear(monkeypatch):
    """Counts lines and calls, which unlike seconds do not depend on the machine."""
    events = []

    def trace(frame, event, arg):
        events.append(event)
        return trace

    def traced(*args):
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            return partition_nodes(*args)
        finally:
            sys.settrace(previous)

    def work(steps):
        events.clear()
        Fused(alternating(steps), torch.zeros(1))
        return len(events)

    monkeypatch.setattr(rewrite, "partition_nodes", traced)
    assert 100 < work(400) <= 4.1 * work(100)
