"""Independent small kernels share a region, and on CUDA a launch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    ALL_ROUTES,
    DEVICES,
    H100,
    Fused,
    assert_same,
    check,
    compiled,
    fused_ops,
    sample,
)

import dvm_graph_fusion as dvm
from dvm_graph_fusion._compiler.plan import Planner
from dvm_graph_fusion._compiler.schedule import schedule
from dvm_graph_fusion._targets.cuda.stacking import stacks

pytestmark = pytest.mark.parametrize("device", DEVICES)


def unrelated(a, b, c, d, e):
    return a.exp(), b.softmax(1), c.sum(0), d.t().contiguous() > 0, (e[:, :50].long() // 2).sum()


def unrelated_inputs(device, dtype=torch.float32):
    return [
        sample(shape, dtype, device) for shape in ((7,), (33, 70), (20, 130), (9, 50), (60, 99))
    ]


def stack_sizes(program, args):
    plan = Planner(schedule(program), H100).plan(args)
    return [len(stack) for stack in stacks(plan)]


def machine_launches(function, *args):
    with torch.profiler.profile() as profile:
        function(*args)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    if not kernels:
        pytest.skip("the profiler sees no kernels, as happens under compute-sanitizer")
    return kernels.count("dvm_machine")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unrelated_small_work_is_one_stack(dtype, device, stacking):
    args = unrelated_inputs(device, dtype)
    fused = check(unrelated, *args)
    (program,) = fused.programs
    assert stack_sizes(program, args) == [5, 1]  # the last joins the parts of the long sum
    alone = fused(*args)
    for _ in range(stacking):
        assert all(map(torch.equal, fused(*args), alone))
    assert device == "cpu" or machine_launches(fused, *args) == 2


def test_large_work_keeps_its_own_region(device, stacking):
    args = [sample(shape, device=device) for shape in ((5,), (600, 600), (6,))]
    fused = check(lambda a, b, c: (a.exp(), b.sin(), c.cos()), *args)
    assert [len(region.ops) for region in fused.regions] == [2, 1]


def test_a_kernel_that_overwrites_waits_for_the_other_readers(device, stacking):
    def overwriting(table, ids, a, b):
        dead = F.embedding(ids, table)
        return dead[1:].sum(0), a.exp(), b.exp(), dead * 2

    args = sample((9, 4)), torch.arange(6), sample((3,)), sample((5,))
    args = [arg.to(device) for arg in args]
    fused = check(overwriting, *args, left=["embedding"], deny=["embedding"])
    assert any(a.donor >= 0 for a in fused.regions[0]._machine.last_plan.allocations)
    assert stack_sizes(fused.programs[0], [F.embedding(args[1], args[0]), *args[2:]]) == [3, 1]
    for _ in range(stacking):
        assert_same(fused(*args), overwriting(*args))


@torch.no_grad()
def test_an_optimizer_step_over_many_parameters(device, stacking):
    def step(parameters, velocities, gradients, rate):
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity.mul_(0.9).add_(gradient)
            parameter.sub_(velocity * rate)

    eager = [[sample((3 + n, 11), device=device) for n in range(40)] for _ in range(3)]
    ours, run = copy.deepcopy(eager), torch.compile(step, backend="dvm")
    for _ in range(stacking + 1):
        run(*ours, 0.1)
        step(*eager, 0.1)
    assert_same(ours, eager)
    assert len(dvm.report().regions) <= 3
    assert device == "cpu" or 0 < machine_launches(run, *ours, 0.1) <= 6


def twin_norms(queries, keys, weight):
    return [F.rms_norm(x, weight.shape, weight) for x in (queries, keys)]


@pytest.mark.parametrize(("rows", "calls"), [(2100, 1), (33_000, 2)])
def test_like_neighbours_share_a_call_unless_they_are_large(device, stacking, rows, calls):
    args = [sample(shape, device=device) for shape in ((rows, 128), (rows, 128), (128,))]
    fused = Fused(twin_norms, *args)
    assert len(fused.regions) == calls
    for _ in range(stacking + 1):
        assert_same(fused(*args), twin_norms(*args))


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_like_neighbours_that_write(device, stacking, route):
    def function(a, b, c):
        a.mul_(0.5).add_(c.sin())
        b.mul_(0.5).add_(a.sin())
        return twin_norms(a, c, b[0])

    ours = [sample((2100, 128), device=device) for _ in range(3)]
    eagers, run = copy.deepcopy(ours), compiled(function, route)
    for _ in range(stacking + 1):
        assert_same([run(*ours), ours], [function(*eagers), eagers])
    assert "sin" in fused_ops()
