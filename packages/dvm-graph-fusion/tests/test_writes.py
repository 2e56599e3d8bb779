"""Assignments to a part of an input go straight into it."""

import copy

import pytest
import torch
from support import ALL_ROUTES, DEVICES, assert_same, compiled, sample

import dvm_graph_fusion as dvm

pytestmark = pytest.mark.parametrize("device", DEVICES)

ROWS, COLUMNS = 50, 16


def row(cache, x):
    cache[7] = x[0].exp()


def rows_and_a_read(cache, x):
    cache[-5:-2] = x * 2
    return cache[-8:].sum(0)


def window(cache, x):
    cache[3:9:2, 1::3] = x[:, :5] + 1


def element(cache, x):
    cache.view(5, 10, COLUMNS)[2, 3, 4] = x.sum()


def two_rows(cache, x):
    cache[1], cache[9] = x[0], x[1].neg()


def increment(cache, x):
    cache[4] += x[0]


def overlapping(cache, x):
    cache[1:4] = cache[:3] * x


def old_value_returned(cache, x):
    old = cache[2:5].sum(0)
    cache[2:5] = x
    return old


def by_a_tensor(cache, x):
    cache[(x[0, 0] > 0).long() - 1] = x[1]


def inner_dims(cache, x):
    cache[:, 2][5:8] = x[:, 0]


SMALL = [row, rows_and_a_read, window, two_rows, increment, overlapping, by_a_tensor, inner_dims]


def swap(cache, x):
    cache[0], cache[1] = cache[1].clone(), cache[0].clone()


def under_a_mask(cache, x):
    cache[cache > x[0, 0]] = 0.5


def rows_under_a_mask(cache, x):
    cache[cache[:, 0] > 0] = x[0]


def scattered_sum(cache, x):
    cache.index_add_(0, (x[:, 0] > 0).long(), x)


OTHERS = [element, old_value_returned, swap, under_a_mask, rows_under_a_mask, scattered_sum]


def run_beside_eager(function, route, device, dtype=torch.float32, **options):
    ours = sample((ROWS, COLUMNS), dtype, device)
    eagers, run = copy.deepcopy(ours), compiled(function, route, **options)
    for _ in range(3):
        x = sample((3, COLUMNS), dtype, device)
        assert_same([run(ours, x), ours], [function(eagers, x), eagers])
    return run, ours, x


def largest_kernel():
    plans = [region._machine.last_plan for region in dvm.report().regions]
    return max(launch.geometry.points for plan in plans for launch in plan.launches)


def ops_run_by(run, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(*args)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("function", SMALL)
def test_only_the_part_is_written(device, function):
    call = run_beside_eager(function, "backend", device)
    assert largest_kernel() <= 8 * COLUMNS
    for region in dvm.report().regions:
        large = [a for a in region._machine.last_plan.allocations if a.shape == (ROWS, COLUMNS)]
        assert all(allocation.donor >= 0 for allocation in large)
    assert not {"aten::clone", "aten::slice_scatter", "aten::index_put"} & ops_run_by(*call)


@pytest.mark.parametrize("function", OTHERS)
def test_other_writes(device, function):
    call = run_beside_eager(function, "backend", device)
    assert not {"aten::index_put", "aten::index_add"} & ops_run_by(*call)


@pytest.mark.slow
@pytest.mark.parametrize("route", ALL_ROUTES)
def test_all_writes_in_turn_with_dynamic_shapes(device, route):
    def function(cache, x):
        return [write(cache, x) for write in SMALL + OTHERS]

    run_beside_eager(
        function, route, device, torch.float64, **{"dynamic": True} if route != "fuse" else {}
    )
    assert dvm.report().regions


def backwards_from_the_end(x):
    x[-2:3:2] = 1
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        backwards_from_the_end,
        lambda x: x[:, 1:].repeat(2, 2),
        lambda x: x[:, 1:].flip(0, 1).repeat(2, 2),
        lambda x: torch.cat([x[1:, 1:].flip(0).flatten(), x[0]]).flip(0) * 2,
    ],
)
def test_dynamic_sizes_that_are_differences(device, function):
    ours = sample((4, 6), device=device)
    eagers = ours.clone()
    assert_same(
        [compiled(function, "backend", dynamic=True)(ours), ours], [function(eagers), eagers]
    )
    assert dvm.report().regions


def row_means(running, x):
    running.lerp_(x.mean(1), 0.1)


def about_the_old_mean(running, x):
    deviations = x - running[:, None]
    running.add_(deviations.mean(1))
    return deviations


@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("shape", [(300, 700), (3, 200_000)], ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("function", [row_means, about_the_old_mean])
def test_a_running_mean(device, route, shape, is_transposed, function):
    """It is written by the kernel that sums, unless all of that kernel's threads read it."""
    running, x = sample(shape[0], device=device), sample(shape, device=device)
    x = x.t().contiguous().t() if is_transposed else x
    expected = running.clone()
    assert_same([compiled(function, route)(running, x), running], [function(expected, x), expected])
    (region,) = dvm.report().regions
    donors = [allocation.donor for allocation in region._machine.last_plan.allocations]
    assert (max(donors) >= 0) == (function is row_means)
