"""Ops that move, pad, pool and resize: forward and backward, through each way in."""

import math
import threading

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, assert_same, check, compiled, fused_ops, reasons, sample
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map

import dvm_graph_fusion as dvm
from dvm_graph_fusion._frontend.own_ops import MAX_POOL_BACKWARD, MAX_POOL_WITH_OFFSETS
from dvm_graph_fusion._routes.backend.whole_ops import keeping_ops_whole

EXACTLY = {"rtol": 0, "atol": 0}
LAYOUTS = [torch.contiguous_format, torch.channels_last]

MOVES = {
    "flip": lambda x: x.flip(1, 3),
    "roll": lambda x: x.roll((1, -1), (2, 3)),
    "repeat": lambda x: x.repeat(2, 1, 1, 3),
    "tril": lambda x: x.tril(1) + x.triu(-2),
    "arange": lambda x: x * torch.arange(1, 2 * x.shape[-1], 2, device=x.device),
    "new_full": lambda x: x + x.new_full(x.shape[-1:], 3),
    "unsafe_chunk": lambda x: torch.cat(x.unsafe_chunk(2, 1)[::-1], 1),
    "tensor_split": lambda x: torch.cat(x.tensor_split([1, 3], 1)[::-1], 1),
    "unsafe_split": lambda x: x.unsafe_split_with_sizes([1, 3], 1)[1],
    "split_copy": lambda x: torch.split_copy(x, 2, 1)[1],
    "cut": lambda x: F.pad(x, (-1, 2, 1, 0)),
    "reflect": lambda x: F.pad(x, (1, 1, 0, 1), "reflect"),
    "replicate": lambda x: F.pad(x, (2, 1, 0, 3), "replicate"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest by 3": lambda x: F.interpolate(x, scale_factor=3, mode="nearest-exact"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
}
OVERLAPPING = [(3, 2, 1), (2, 1, 1), ((2, 3), (1, 2), (1, 0)), (3, 2), (2, 2, 1, 2, True)]
WINDOWS = [(2,), (2, 3), *OVERLAPPING]


def image(device, shape=(2, 4, 9, 12), layout=torch.contiguous_format):
    return sample(shape, device=device).contiguous(memory_format=layout)


def with_gradient(function):
    def both(x):
        with torch.enable_grad():
            result = function(x := x.detach().requires_grad_())
            return result.detach(), torch.autograd.grad(result, x, result.detach().cos())[0]

    return both


def trained(function, x):
    result = function(x := x.clone().requires_grad_())
    torch.manual_seed(1)
    result.backward(sample(result.shape, result.dtype, result.device))
    return result.detach(), x.grad


def left_to_pytorch():
    return {name for name in reasons() if name.startswith(("aten.", "dvm.", "prims."))}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MOVES)
def test_an_op_and_its_backward_are_fused(name, device):
    check(with_gradient(lambda x: -MOVES[name](x * 2)), image(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in MOVES if "_shuffle" not in name])
def test_one_program_serves_other_sizes(name, device):
    def function(x):
        return -MOVES[name](x * 2)

    fused = check(function, image(device), dynamic=True)
    x = image(device, (3, 4, 14, 17))
    assert_same(fused(x), function(x))


def network(x):
    x = F.max_pool2d(F.pad(x, (1, 1, 1, 1), "reflect").relu(), 3, 2, 1)
    x = F.interpolate(x.flip(2).tril(2), scale_factor=2, mode="bilinear")
    return F.interpolate(F.avg_pool2d(x.roll(1, 3), 2), scale_factor=2).repeat(1, 2, 1, 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["backend", "fuse"])
def test_a_network_of_them_trains_with_nothing_left(route, device):
    x = image(device)
    assert_same(trained(compiled(network, route), x), trained(network, x))
    assert fused_ops() >= {"max_pool_backward", "upsample_bilinear2d_backward", "flip", "roll"}
    assert not left_to_pytorch()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_inductor_hands_over_its_own_forms(device):
    def function(x):
        return F.max_pool2d(F.pad(x.flip(3).tril(), (1, 1, 1, 1), "reflect"), 2).roll(1, 2)

    x = image(device)
    assert_same(trained(compiled(function, "inductor"), x), trained(function, x))
    assert fused_ops() >= {"_low_memory_max_pool_with_offsets", "_unsafe_index", "rev", "iota"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [17, 400])
def test_a_long_cat_is_a_region_of_its_own(count, device):
    parts = [sample((3, 1 + n % 3), device=device) for n in range(count)]
    fused = check(lambda *parts: torch.cat([part * 2 for part in parts], 1) + 1, *parts, **EXACTLY)
    assert fused.programs[-1].origins == ("aten.cat.default", "aten.add.Tensor")
    assert not dvm.report().declined


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("arguments", "dtype", "is_fused"),
    [
        ((-1, 7, 0.25), torch.float32, True),
        ((0, 32), torch.bfloat16, True),
        ((2**40, 2**40 + 64, 2), torch.int64, True),
        ((0, 3.15, 0.1), torch.float32, False),
        ((2**24, 2**24 + 32), torch.float32, False),
    ],
)
def test_a_range_is_fused_where_nothing_rounds(arguments, dtype, is_fused, device):
    def function(x):
        return x + torch.arange(*arguments, dtype=dtype, device=device)

    fused = check(function, torch.zeros(32, dtype=dtype, device=device), **EXACTLY)
    assert bool(fused.declined) != is_fused


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_several_indices_are_one_load(dynamic, device):
    x = sample((5, 6, 7), device=device)
    rows, columns = (torch.tensor(n, device=device) for n in ([[-5], [4], [0]], [5, -1, 2, -6]))
    for function in (lambda x, i, j: (x * 2)[i, j] + 1, lambda x, i, j: x[:, i, j] + x.take(j)):
        check(function, x, rows, columns, dynamic=dynamic, **EXACTLY)
    check(lambda x, i, j: x.permute(0, 2, 1)[i, :, j], x, rows, columns, dynamic=dynamic)
    check(lambda x, i, j: x[i, :, j], x, rows, columns, dynamic=dynamic, left=["index"])


@pytest.mark.parametrize("place", [(0, 6), (1, -7), (5, 0), (-6, 5), (2**62, 0)])
def test_any_one_index_out_of_range_is_an_error(place):
    x, origin = sample((5, 6)), torch.zeros(1, dtype=torch.int64)
    fused = check(lambda x, i, j: x[i, j], x, origin, origin.clone())
    with pytest.raises(IndexError):
        fused(x, *torch.tensor(place)[:, None])


def with_ties(x):
    """Few distinct values, zeros of both signs, NaNs side by side, and a corner of -inf."""
    x = x.round()
    x[0, 1, 4, 4:6], x[1, :, :3, :3] = math.nan, -math.inf
    return x


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("arguments", [*WINDOWS, (3, 1, 1)], ids=str)
def test_max_pooling_gives_eagers_indices(arguments, device):
    x = with_ties(image(device))
    pool = lambda x: F.max_pool2d(x, *arguments, return_indices=True)  # noqa: E731
    maxima, _ = check(pool, x, **EXACTLY)(x)
    assert torch.equal(maxima.nan_to_num().signbit(), pool(x)[0].nan_to_num().signbit())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("arguments", WINDOWS, ids=str)
def test_max_pooling_saves_only_bytes(arguments, layout, device):
    def pool(x):
        return F.max_pool2d(x * 2, *arguments)

    x, fused = with_ties(image(device, layout=layout)), compiled(pool, "fuse")
    # On CUDA, eager's channels-last kernel loses the gradient of a window of minus infinities.
    expected = trained(pool, x.contiguous() if device == "cuda" else x)
    assert_same(trained(fused, x), tree_map(lambda t: t.contiguous(memory_format=layout), expected))
    if (device, layout) == ("cpu", torch.channels_last) and arguments in OVERLAPPING:
        assert "faster" in reasons()["aten.max_pool2d_with_indices.default"]
        return
    assert fused_ops() >= {"max_pool_with_offsets", "max_pool_backward"}
    result = fused(x.requires_grad_())
    assert [saved.dtype for saved in result.grad_fn.saved_tensors] == [torch.uint8]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_ops_with_offsets_also_run_unfused(layout, device):
    x, windows = with_ties(image(device, layout=layout)), ([3, 2], [2, 1], [1, 1], [1, 2], True)
    expected = with_gradient(lambda x: F.max_pool2d(x, *windows))(x)
    maxima, offsets = MAX_POOL_WITH_OFFSETS(x, *windows)
    is_channels_last = layout == torch.channels_last
    gradient = MAX_POOL_BACKWARD(maxima.cos(), offsets, x.shape[-2:], is_channels_last, *windows)
    assert_same((maxima, gradient), expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {"max_pool_with_offsets", "max_pool_backward"}), ({"max_regions": 0}, set())],
)
def test_offsets_under_the_backend_with_a_dynamic_batch(options, expected):
    def pool(x):
        torch._check(x.shape[-2] == 9 and x.shape[-1] == 12)
        return F.max_pool2d(x, 3, 2, 1)

    fused = compiled(pool, "backend", options, dynamic=True)
    for batch in (2, 5):
        x = image("cpu", (batch, 4, 9, 12))
        assert_same(trained(fused, x), trained(pool, x))
    assert fused_ops() == expected


def test_denied_pooling_keeps_its_indices():
    pool = compiled(lambda x: F.max_pool2d(x, 2), "backend", {"deny": "max_pool2d_with_indices"})
    trained(pool, image("cpu"))
    assert left_to_pytorch() == {
        "aten.max_pool2d_with_indices.default",
        "aten.max_pool2d_with_indices_backward.default",
    }


def test_a_second_derivative_turns_offsets_back_into_indices():
    def pool(x):
        return F.max_pool2d(x * 2, 3, 2, 1).sin()

    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    x = image("cpu").requires_grad_()
    assert_same(curvature(compiled(pool, "fuse"), x), curvature(pool, x))
    assert "max_pool_with_offsets" in fused_ops()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "arguments",
    [*WINDOWS[:-1], (3, 1, 1), ((4, 12),), (2, 2, 1, True, False), (3, 2, 1, False, True, 5)],
    ids=str,
)
def test_average_pooling_and_its_backward(arguments, device):
    check(with_gradient(lambda x: F.avg_pool2d(x, *arguments)), image(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
@pytest.mark.parametrize("size", [(224, 31), (50, 333)], ids=str)
def test_a_byte_image_is_resized_and_normalised_in_one_region(size, mode, layout, device):
    def prepare(pixels, mean):
        return (F.interpolate(pixels.float(), size, mode=mode) / 255 - mean) * 4

    pixels = torch.randint(256, (2, 3, 300, 100), dtype=torch.uint8, device=device)
    pixels = pixels.contiguous(memory_format=layout)
    fused = check(prepare, pixels, sample((3, 1, 1), device=device))
    assert len(fused.programs) == 1
    allocations = fused.regions[0]._machine.last_plan.allocations
    assert all(math.prod(each.shape) != pixels.numel() for each in allocations)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "size", [(90,), (224,), (90, 3), (224, 3), (90, 3, 3), (224, 3, 3)], ids=str
)
def test_interpolation_reads_the_places_that_each_of_eagers_kernels_does(size, channels, threads):
    mode = ("linear", "bilinear", "trilinear")[len(size) - 1]
    length = {90: 37, 224: 300}[size[0]]
    stripes = (torch.arange(length) % 2).float().view(length, *[1] * (len(size) - 1))
    x = stripes.repeat(2, channels, 1, *[2] * (len(size) - 1))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(lambda x: F.interpolate(x, size, mode=mode) * 2, x, atol=5e-7, rtol=0)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("aligns", [False, True])
def test_an_infinite_gradient_spreads_as_in_eager(aligns, device):
    def backward(grad):
        return torch.ops.aten.upsample_bilinear2d_backward(grad, [6, 8], [1, 48, 3, 4], aligns)

    check(backward, torch.eye(48, device=device).view(1, 48, 6, 8).neg().log1p())


WHOLE = {
    "upsample_bicubic2d": lambda x: F.interpolate(x, scale_factor=1.5, mode="bicubic"),
    "upsample_trilinear3d_backward": lambda x: F.interpolate(x[None], (5, 5, 5), mode="trilinear"),
    "multi_margin_loss": lambda x: F.multi_margin_loss(x[0, 0], torch.arange(x.shape[2])),
    "multilabel_margin_loss_forward": lambda x: F.multilabel_margin_loss(
        x[0, 0], torch.ones_like(x[0, 0], dtype=torch.int64)
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("mode", "rank"),
    [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
    + [(mode, rank) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)],
)
def test_tracing_predicts_the_strides_of_atens_resizing(mode, rank, device):
    x = sample((2, *[6] * rank, 3), device=device).movedim(-1, 1)
    function = with_gradient(lambda x: F.interpolate(x, scale_factor=2, mode=mode))
    one_thread = torch.autograd.set_multithreading_enabled(False)  # as under AOTAutograd
    with one_thread, enable_python_dispatcher(), keeping_ops_whole():
        (results,) = make_fx(function, tracing_mode="symbolic")(x).graph.output_node().args
    traced = [tuple(map(int, node.meta["val"].stride())) for node in results]
    assert traced == [result.stride() for result in function(x)]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_backend_keeps_whole_what_it_does_not_fuse(dynamic):
    def function(x):
        return sum(op(x).sum() for op in WHOLE.values())

    fused, x = compiled(function, "backend", dynamic=dynamic, fullgraph=True), image("cpu")
    assert_same(trained(fused, x), trained(function, x))
    assert left_to_pytorch() >= {f"aten.{name}.default" for name in WHOLE}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bytes_are_resized_by_atens_own_kernel(mode):
    def resize(pixels):
        return F.interpolate(pixels, (20, 7), mode="bilinear")

    with mode():
        pixels = torch.randint(256, (1, 3, 9, 12), dtype=torch.uint8)
        assert torch.equal(compiled(resize, "backend")(pixels), resize(pixels))
    assert left_to_pytorch() == {"aten.upsample_bilinear2d.default"}


def test_other_tracers_still_take_them_apart():
    def trace():
        with enable_python_dispatcher():
            module = make_fx(MOVES["nearest"], tracing_mode="fake")(image("cpu"))
        are_whole.append("upsample" in module.code)

    are_whole = []
    with keeping_ops_whole():
        trace()
        other = threading.Thread(target=trace)
        other.start()
        other.join()
    trace()
    assert are_whole == [True, False, False]
