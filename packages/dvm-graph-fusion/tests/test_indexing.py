"""Loads and writes at the places that an integer tensor gives."""

import random

import pytest
import torch
import torch.nn.functional as F
from support import ALL_ROUTES, DEVICES, DTYPES, Fused, assert_same, check, compiled, sample

import dvm_graph_fusion as dvm

EXACT = {"rtol": 0, "atol": 0}


def places(size, *shape, device="cpu", least=0):
    return torch.randint(least, size, shape).to(device)


def distinct(size, count, device="cpu"):
    return torch.randperm(size)[:count].to(device)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if "float8" not in str(d)], ids=str)
@pytest.mark.parametrize("width", [1, 5, 64, 1032, 5000])
def test_rows_and_columns_in_every_dtype(machine, dtype, width):
    def function(table, ids, rows, new):
        taken = F.embedding(ids, table), table.t().index_select(1, ids[0]), table[ids.int() - 9]
        return *taken, table.index_copy(0, rows, new), table.t().index_copy(1, rows, new.t())

    table, new = sample((23, width), dtype, machine), sample((7, width), dtype, machine)
    ids, rows = places(23, 3, 40, device=machine), distinct(23, 7, machine)
    fused = check(function, table, ids, rows, new, **EXACT)
    for _ in range(9 if machine == "cuda" else 0):  # until it is hot
        assert_same(fused(table, ids, rows, new), function(table, ids, rows, new), **EXACT)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_embedding_and_its_norm_are_one_kernel(machine, dynamic):
    def function(words, positions, ids, at):
        return F.layer_norm(F.embedding(ids, words) + F.embedding(at, positions), [96])

    tables = sample((50, 96), device=machine), sample((20, 96), device=machine)
    ids = places(50, 4, 9, device=machine), places(20, 1, 9, device=machine)
    check(function, *tables, *ids, kernels=1, dynamic=dynamic)


def test_a_lookup_for_each_row_of_a_reduction(machine):
    def function(x, labels):
        return x.amax(1, keepdim=True) - x.gather(1, labels), x.sum(0) * x[0].gather(0, labels[0])

    check(function, sample((30, 3000), device=machine), places(3000, 30, 1, device=machine))


def step_of(generator, x, index):
    """One random op on a tensor of three dims. It has three dims again."""
    dim = generator.randrange(3)
    size, listed = x.shape[dim], index[: generator.randint(1, 9)]
    shuffled = (torch.arange(size, device=x.device) + index[0]) % size
    steps = [
        lambda: x.index_select(dim, listed % size),
        lambda: x[(slice(None),) * dim + (listed % (2 * size) - size,)],
        lambda: x.gather(dim, (x.abs() * 64).long() % size),
        lambda: x.index_copy(dim, shuffled, x * 2),
        lambda: x.index_copy(dim, shuffled[:1], x.amax(dim, keepdim=True)),
        lambda: x.index_copy(dim, shuffled, torch.cat(x.chunk(2, dim - 1)[::-1], dim - 1)),
        lambda: x.transpose(dim, dim - 1),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.narrow(dim, size // 3, size - size // 3),
        lambda: torch.cat([x, -x], dim),
        lambda: x - x.amin(dim, keepdim=True),
    ]
    return generator.choice(steps)()


def chain(seed):
    def function(x, index):
        generator, values = random.Random(seed), [x]
        for _ in range(6):
            values.append(step_of(generator, generator.choice(values[-2:]), index))
        return values[-1] + 1, values[-3] + 1

    return function


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seeds", range(4))
def test_random_chains(device, seeds, stacking):
    for seed in range(25 * seeds, 25 * seeds + 25):
        function, shape = chain(seed), random.Random(seed).choices([1, 2, 4, 6, 18], k=3)
        args = sample(shape, device=device), places(1000, 9, device=device)
        fused = Fused(function, *args)
        for _ in range(stacking + 1):
            assert_same(fused(*args), function(*args), **EXACT)
        assert not [name for name, _ in fused.declined if "index" in name or "gather" in name], seed


@pytest.mark.parametrize("shape", [(6, 3), (3, 600), (400, 64)], ids=str)
def test_of_equal_indices_the_last_wins_on_the_cpu(shape):
    def function(x, index, values):
        joined = torch.cat([values[2:], values[:2]])
        spread = values.view(2, -1, shape[1]).transpose(0, 1) if shape[0] % 2 == 0 else values
        return [x.index_copy(0, index, v.reshape(shape) + 1) for v in (values, joined, spread)]

    check(function, sample((2, shape[1])), places(2, shape[0]), sample(shape), **EXACT)


FAILING = {
    "embedding": lambda x, i: F.embedding(i, x) + 1,
    "of which a part is used": lambda x, i: F.embedding(i, x)[:1] + 1,
    "index_select": lambda x, i: x.index_select(1, i).sum(),
    "index": lambda x, i: x[i] + 1,
    "gather": lambda x, i: x.gather(0, i[:, None]) + 1,
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3] + 1),
}


@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("name", FAILING)
def test_an_index_out_of_range_is_eagers_error(name, route):
    function, x = FAILING[name], sample((5, 5))
    fused = compiled(function, route)
    assert_same(fused(x, torch.tensor([0, 4, 2])), function(x, torch.tensor([0, 4, 2])))
    assert {"embedding", "index_select", "index", "gather", "index_copy"} & {
        op.split(".")[1] for region in dvm.report().regions for op in region.ops
    }
    for wild in (5, -6, 2**32, 2**62, -(2**63)):
        with pytest.raises((IndexError, RuntimeError)) as eager:
            function(x, torch.tensor([0, 1, wild]))
        with pytest.raises(eager.type):
            fused(x, torch.tensor([0, 1, wild]))


@pytest.mark.parametrize("name", FAILING)
def test_wild_indices_touch_no_other_memory(name):
    """The sanitizer session is what shows it."""
    x, index = sample((5, 5)), torch.tensor([0, 4, 2])
    fused = Fused(FAILING[name], x, index)
    for wild in (5, 6, -6, 1000, 2**31, 2**32 + 1, 2**61, -(2**63)):
        with pytest.raises(IndexError):
            fused(x, torch.tensor([0, 1, wild]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["index_copy_", "assignment"])
def test_under_the_backend_a_write_touches_only_its_rows(device, form):
    def write(cache, at, x):
        if form == "assignment":
            cache[:, at] = x.exp()
        else:
            cache.index_copy_(1, at, x.exp())
        return cache.sum(1)

    cache, x = sample((4, 500, 16), device=device), sample((4, 2, 16), device=device)
    expected, at, fused = cache.clone(), distinct(500, 2, device), compiled(write, "backend")
    assert_same(
        (fused(cache, at, x), cache), (write(expected, at, x), expected), atol=1e-4, rtol=1e-5
    )
    (region,) = dvm.report().regions
    stores = [launch for launch in region._machine.last_plan.launches if not launch.kernel.reduced]
    assert max(launch.geometry.points for launch in stores) == x.numel()


@pytest.mark.parametrize("route", ALL_ROUTES)
def test_gradients(route):
    def loss(table, ids, at):
        rows = F.embedding(ids, table, padding_idx=1).tanh()
        return (rows.index_copy(0, at, rows[at] * 2).gather(1, ids[:, None] % 8) ** 2).sum()

    table, ids, at = sample((9, 8)).requires_grad_(), places(9, 12), distinct(12, 3)
    outcomes = [f(table, ids, at) for f in (compiled(loss, route), loss)]
    assert_same(*[(x, torch.autograd.grad(x, table)) for x in outcomes])


def test_a_range_is_an_input_where_a_region_has_no_other():
    def function(x):
        steps = torch.arange(3, 40, 2)
        return (steps[:, None] > steps).float().cumsum(0) + x * steps

    check(function, sample((19,)), left=["cumsum"])


UNREAD = {
    "filled": lambda x, i: x[i].fill_(1) + x[0],
    "only its shape": lambda x, i: torch.zeros_like(x[i].exp()) + x[0],
    "a bias times zero": lambda x, i: torch.addmm(x[i], x[:3], x, beta=0) + 1,
    "cut off": lambda x, i: torch.cat([x[i], x])[3:] + 1,
}


@pytest.mark.parametrize("name", UNREAD)
def test_an_index_is_checked_though_its_rows_are_not_used(name):
    x, fused = sample((5, 5)), dvm.fuse(UNREAD[name])
    for _ in range(3):
        assert_same(fused(x, torch.tensor([0, 1, 2])), UNREAD[name](x, torch.tensor([0, 1, 2])))
    assert dvm.report().callables[0].replayed == 2
    with pytest.raises(IndexError):
        fused(x, torch.tensor([0, 1, 7]))


UPDATES = {
    "a sum": lambda total, x, i: total.add_(x[i]).sum(),
    "after the lookup": lambda total, x, i: (x[i] + total, total.mul_(2).sum()),
    "a row": lambda total, x, i: total.index_copy_(0, i[:1], x[i[2:]]).sum(),
    "a quotient": lambda total, x, i: total.add_((12 // (7 - i))[:, None]).sum(),
}


@pytest.mark.parametrize("route", ["backend", "fuse"])
@pytest.mark.parametrize("name", UPDATES)
def test_a_call_that_fails_leaves_its_inputs_as_eager_does(name, route):
    fused, x = compiled(UPDATES[name], route), sample((5, 5))
    fused(torch.ones(3, 5), x, torch.tensor([0, 1, 2]))
    assert dvm.report().regions
    total = torch.ones(3, 5)
    with pytest.raises((IndexError, RuntimeError)):
        fused(total, x, torch.tensor([0, 1, 7]))
    assert_same(total, torch.ones(3, 5))


@pytest.mark.parametrize("device", DEVICES)
def test_rows_beyond_the_tensor_check_no_label(device):
    def losses(x, labels):
        own = F.cross_entropy(x, torch.arange(3, device=device), reduction="none")
        return own, F.cross_entropy(x, labels - 1, reduction="none")

    check(losses, sample((3, 3), device=device), torch.tensor([1, 3, 2], device=device))


@pytest.mark.parametrize("pick", [lambda y, j: y[:, j], lambda y, j: y[:, :2] + j])
def test_a_division_by_zero_raises_where_it_is_not_picked(pick):
    args = sample((5, 4), torch.int64), torch.tensor([1, 2, 0, 3]), torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        Fused(lambda x, divisors, j: pick(x // divisors + 1, j), *args)(*args)


@pytest.mark.parametrize("device", DEVICES)
def test_an_index_from_a_column_reduction_is_checked_only_when_whole(device):
    def function(x):
        rows = x.amax(0, keepdim=True).long()
        return torch.zeros(9, 300, device=device).scatter(0, rows, 1.0), rows % (rows + 1)

    x = -50 * torch.ones(70, 300, device=device)
    x[33] = torch.arange(300) % 9
    check(function, x)


@pytest.mark.parametrize("device", DEVICES)
def test_a_gather_whose_stride_is_a_difference_of_dynamic_sizes(device):
    args = sample((6, 5, 4), device=device), torch.tensor([0, -1, 0], device=device)
    check(lambda x, i: (x[None, :, :, 1:] * 2)[i, i], *args, dynamic=True)
