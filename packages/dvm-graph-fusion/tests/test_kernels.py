"""Composite ops, layouts and what must share a kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, FLOATS, Fused, assert_same, check, fused_ops, sample

import dvm_graph_fusion as dvm
from dvm_graph_fusion._compiler.bytecode import Mode


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x, cos, sin):
    heads = x.view(*x.shape[:2], -1, cos.shape[-1]).transpose(1, 2)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat((-high, low), -1) * sin


def with_gradients(function):
    def run(grad, *args):
        args = [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
        result = function(*args)
        wanted = [arg for arg in args if arg.requires_grad]
        return result.detach(), *torch.autograd.grad(result, wanted, grad)

    return run


ROW_OPS = {
    "softmax": lambda x, w, b: (x * w + b).softmax(-1),
    "log_softmax": lambda x, w, b: (x * w + b).log_softmax(-1),
    "layer_norm": lambda x, w, b: F.gelu(F.layer_norm(x + 1, w.shape, w, b)),
    "rms_norm": lambda x, w, b: F.silu(F.rms_norm(x + b, w.shape, w)),
    "rms_norm by hand": lambda x, w, b: rms_norm(x + b, w),
    "var": lambda x, w, b: (x + b) / (x * w).var(-1, keepdim=True),
}


@pytest.mark.parametrize("shape", [(3, 5, 7), (70, 768), (33, 4099), (32, 70_000)], ids=str)
@pytest.mark.parametrize("name", ROW_OPS)
def test_a_row_reduction_and_its_neighbours_are_one_kernel(machine, name, shape):
    args = [sample(size, device=machine) for size in (shape, shape[-1:], shape[-1:])]
    fused = Fused(ROW_OPS[name], *args)
    exact = ROW_OPS[name](*(arg.double() for arg in args))
    assert_same(fused(*args), exact.float())
    # On a GPU these measure a long row's pieces, join the results, and then scale the row.
    is_cut = machine == "cuda" and shape[-1] == 70_000 and name.endswith(("max", "layer_norm"))
    assert (fused.left, len(fused.launches)) == ([], 3 if is_cut else 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ROW_OPS)
def test_backward_is_as_accurate_as_eager(device, name, dtype):
    function = with_gradients(ROW_OPS[name])
    args = [sample(size, dtype, device) for size in ((4, 50, 96), (4, 50, 96), (96,), (96,))]
    fused = Fused(function, *args)
    exact = function(*(arg.double() for arg in args))
    for ours, eager, truth in zip(fused(*args), function(*args), exact, strict=True):
        assert ours.dtype == eager.dtype
        assert (ours - truth).norm() <= 1.5 * (eager - truth).norm() + 1e-7 * truth.norm()
    assert fused.left == []


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :67, :67].transpose(1, 2),
        lambda x: x[:, 1:68, 3:70],
        lambda x: x[:, :134:2, :134:2],
        lambda x: x[:, :67, :1],
        lambda x: x[:1, :1, :67].expand(3, 67, 67),
        lambda x: x[0, 0, 0],
        lambda x: x.permute(0, 2, 1)[1, 5:72, :67],
    ],
)
def test_views_are_strided_loads(machine, view, dtype):
    x, y = sample((3, 140, 140), dtype, machine), sample((3, 67, 67), dtype, machine)
    fused = check(lambda x, y: y + view(x), x, y, kernels=1)
    assert len(fused.regions[0]._machine.last_plan.allocations) == 1
    check(lambda x, y: y + x, view(x), y, kernels=1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotary_embedding_is_one_kernel(machine, dynamic):
    args = [sample(size, device=machine) for size in ((2, 9, 5 * 32), (9, 32), (9, 32))]
    run = torch.compile(rotary, backend="dvm")
    for arg, dim in zip(args, (1, 0, 0), strict=True):
        (torch._dynamo.mark_dynamic if dynamic else torch._dynamo.mark_static)(arg, dim)
    assert_same(run(*args), rotary(*args))
    (region,) = dvm.report().regions
    assert (len(region._machine.last_plan.launches), dvm.report().declined) == (1, ())
    check(with_gradients(rotary), sample((2, 5, 9, 32), device=machine), *args)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x + y).view(y.shape[1], -1) * 2,
        lambda x, y: (x + y[0]).view(-1)[3:-3] * 2,
        lambda x, y: (x.t() + 1).reshape(x.shape) - y,
        lambda x, y: torch.cat([x * 2, y[:, :3], x.exp()], 1) + 1,
        lambda x, y: torch.cat([x, y]).softmax(0),
        lambda x, y: torch.stack([x + 1, y], -1).flatten(-2).sum(-1),
        lambda x, y: F.pad(x * y, (1, 2, 0, 1), value=3.0).relu(),
        lambda x, y: sum(part.sum() for part in (x * y).split([1, x.shape[1] - 1], 1)),
        lambda x, y: (x - x.mean(0)) / (y - y.amax()).amin(1, keepdim=True),
        lambda x, y: ((x + y).sum(0), (x + y).sum(1), x + y),
        lambda x, y: (x[:, None] * y[None]).cos().mean((0, 2)) + x.shape[0],
    ],
)
def test_views_and_cats_inside_a_region(device, function, dynamic):
    check(function, sample((6, 4), device=device), sample((6, 4), device=device), dynamic=dynamic)


def test_a_stencil_does_not_blow_up():
    def smooth(x):
        for _ in range(12):
            x = x[1:, 1:] * 0.5 + x[:-1, 1:] * 0.25 + x[1:, :-1] * 0.25
        return x

    assert len(check(smooth, sample((40, 40))).launches) <= 12


@pytest.mark.parametrize("device", DEVICES)
def test_a_region_larger_than_one_kernel(device):
    def chain(*tensors):
        total = tensors[0]
        for step in range(150):
            total = total.tanh() * (1 + step / 100) + tensors[step % len(tensors)]
        return total

    args = [sample((5, 40), device=device) * 3 for _ in range(45)]
    fused = Fused(chain, *args)
    assert_same(fused(*args), chain(*args), rtol=1e-4, atol=1e-4)  # 450 roundings deep
    assert (fused.left, len(fused.launches) > 3) == ([], True)


def test_the_lane_axis_follows_the_real_strides(machine):
    x = sample((64, 80), device=machine)
    fused = Fused(lambda x: x.sum(1), x)
    for arg, mode in ((x, Mode.ROW), (x.t().contiguous().t(), Mode.COLUMN)):
        assert_same(fused(arg), x.sum(1))
        assert fused.launches[0].geometry.mode == mode


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(device, reduction):
    def loss(x, target):
        return F.cross_entropy(x, target, reduction=reduction)

    x, target = sample((9, 50), device=device), torch.randint(1, 50, (9,), device=device)
    x[:, 0], target[3] = -math.inf, -100
    grad = sample((9,) if reduction == "none" else (), device=device)
    check(with_gradients(loss), grad, x, target)


def test_bad_integers_get_eagers_errors():
    x, target = sample((4, 5)), torch.tensor([0, 1, 5, 2])
    with pytest.raises(IndexError, match="out of range"):
        Fused(lambda x, t: F.cross_entropy(x, t), x, target)(x, target)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        Fused(lambda a, b: a // b, target, target)(target, target)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_division_by_zero_gives_eagers_value_on_cuda(dtype):
    def function(a, b):
        results = a % b, a.fmod(b), a // b, a.div(b, rounding_mode="trunc")
        return results, [result.double() for result in results]

    a = torch.tensor([0, 7, -7, 2**31, 2**32 - 1, 2**32, -(2**40)], device="cuda").to(dtype)
    fused = Fused(function, a, torch.zeros_like(a))
    assert_same(fused(a, torch.zeros_like(a)), function(a, torch.zeros_like(a)), atol=0, rtol=0)
    assert not fused.left


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_work_after_a_product_is_done_in_place(device, dtype):
    x, weight, bias = (sample(size, dtype, device) for size in ((6, 16), (24, 16), (24,)))
    fused = check(lambda x, w, b: F.linear(x, w, b).relu(), x, weight, bias, kernels=1)
    (allocation,) = fused.regions[0]._machine.last_plan.allocations
    assert allocation.donor == 3  # the product, which follows the three arguments
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(x, weight, bias)
    assert not {"aten::clone", "aten::contiguous"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (product := a @ b, product.exp()),
        lambda a, b: (product := a @ b) + product.t(),
        lambda a, b: (a @ b).softmax(-1),
        lambda a, b: (product := a @ b) / product.sum(0),
        lambda a, b: torch.bmm(a[None], b[None]) * 2,
        lambda a, b: torch.addmm(b[0], a, b, beta=0.5, alpha=-2).abs(),
        lambda a, b: torch.addmm(b * math.nan, a, b, beta=0).abs(),
    ],
)
def test_products(device, function):
    check(function, sample((8, 8), device=device), sample((8, 8), device=device))


def test_a_lone_product_stays_with_aten():
    fused = check(lambda a, b: (a @ b).t(), sample((3, 4)), sample((4, 5)), left=["mm"])
    assert fused.declined == [("aten.mm.default", "no fusible work follows the product")]


@pytest.mark.parametrize("batch", [(), (3,)])
def test_k_of_one_becomes_a_multiply(batch):
    fused = check(lambda a, b: a @ b.mT, sample((*batch, 6, 1)), sample((*batch, 5, 1)), kernels=1)
    assert "matmul" not in str(fused.programs[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm(device, training, layout):
    def build():
        torch.manual_seed(0)
        return (
            torch.nn.Sequential(torch.nn.BatchNorm2d(20), torch.nn.ReLU())
            .to(device)
            .train(training)
        )

    def step(model, run):
        x = sample((4, 20, 9, 9), device=device).contiguous(memory_format=layout).requires_grad_()
        result = run(x)
        result.square().mean().backward()
        return result, x.grad, [p.grad for p in model.parameters()], list(model.buffers())

    expected = step(model := build(), model)
    assert_same(step(model := build(), torch.compile(model, backend="dvm")), expected)
    assert "native_batch_norm_backward" in fused_ops()


@pytest.mark.parametrize("device", DEVICES)
def test_the_same_input_gives_the_same_bits(device):
    def sums(x):
        return x.sum(), x.sum(0), x.var(), x.softmax(1)

    x = sample((1500, 700), device=device)
    fused, threads = Fused(sums, x), torch.get_num_threads()
    first = fused(x)
    misaligned = torch.empty(x.numel() + 1, device=device)[1:].view_as(x).copy_(x)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert all(map(torch.equal, fused(x), first))
            assert all(map(torch.equal, fused(misaligned), first))
    finally:
        torch.set_num_threads(threads)
