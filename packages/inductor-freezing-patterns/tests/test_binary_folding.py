import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, applied, assert_matches, batch_norm, declined, freeze
from torch import nn

import inductor_freezing_patterns as ifp

pytestmark = pytest.mark.usefixtures("device")

# Each gives a layer with 4 output channels, its input's shape, and a per-channel constant's.
LAYERS = {
    "linear": lambda: (nn.Linear(6, 4), (2, 3, 6), (4,)),
    "linear without bias": lambda: (nn.Linear(6, 4, bias=False), (3, 6), (1, 4)),
    "conv1d": lambda: (nn.Conv1d(6, 4, 3), (2, 6, 6), (4, 1)),
    "grouped conv": lambda: (nn.Conv2d(6, 4, 3, groups=2, bias=False), (2, 6, 6, 6), (4, 1, 1)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2, padding=1), (2, 2, 3, 3, 3), (1, 4, 1, 1, 1)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 4, 3), (2, 4, 2, 2), (4, 1, 1)),
    "grouped transposed": lambda: (
        nn.ConvTranspose2d(6, 4, 3, stride=2, groups=2),
        (2, 6, 3, 3),
        (4, 1, 1),
    ),
}
OPERATIONS = {
    "add": lambda y, c: y + c,
    "add with alpha": lambda y, c: torch.add(y, c, alpha=3),
    "add reversed with alpha": lambda y, c: torch.add(c, y, alpha=3),
    "sub with alpha": lambda y, c: torch.sub(y, c, alpha=0.5),
    "sub reversed with alpha": lambda y, c: torch.sub(c, y, alpha=0.5),
    "rsub": lambda y, c: torch.rsub(y, c, alpha=2),
    "mul reversed": lambda y, c: c * y,
    "div": lambda y, c: y / c,
    "scalars": lambda y, c: 1 - (-y * 2) / 0.7 + True,
    "constant built in the graph": lambda y, c: y * (torch.ones(c.shape) + 2),
}


def layer_net(kind, operation):
    layer, shape, constant_shape = LAYERS[kind]()
    constant = torch.rand(constant_shape) + 0.5
    return Net(lambda m, x: operation(m.layer(x), m.c), layer=layer, c=constant), torch.randn(shape)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("kind", ["linear", "grouped transposed"])
def test_each_operation_folds(kind, operation):
    before, after, _ = freeze(*layer_net(kind, OPERATIONS[operation]))
    assert before["arithmetic"] > 0 == after["arithmetic"]


@pytest.mark.parametrize("kind", LAYERS)
def test_each_layer_takes_a_long_chain(kind):
    def chain(y, c):
        for _ in range(5):
            y = (y * c + 0.25) / 1.1 - c
        return y

    before, after, _ = freeze(*layer_net(kind, chain))
    assert (before["arithmetic"], after["arithmetic"]) == (20, 0)


@pytest.mark.parametrize("kind", ["grouped conv", "transposed", "grouped transposed"])
def test_batch_norm_and_what_follows(kind):
    layer, shape, _ = LAYERS[kind]()
    net = Net(lambda m, x: m.bn(m.layer(x)) * 3 + 1, layer=layer, bn=batch_norm(4))
    assert freeze(net, torch.randn(shape)).after["arithmetic"] == 0
    assert applied("fold_conv") == 1


def test_channels_are_followed_through_a_permute():
    net = Net(lambda m, x: m.a(x).permute(0, 2, 3, 1) * m.c, a=nn.Conv2d(4, 4, 3), c=torch.randn(4))
    assert freeze(net, torch.randn(2, 4, 6, 6)).after["mul"] == 0


@pytest.mark.parametrize(("alpha", "beta"), [(3, 0.5), (2, 0)])
def test_alpha_and_beta(alpha, beta):
    bias = torch.randn(1, 4) if beta else torch.full((4,), torch.nan)
    net = Net(
        lambda m, x: torch.addmm(m.b, x, m.w, alpha=alpha, beta=beta) + 1,
        w=torch.randn(6, 4),
        b=bias,
    )
    assert freeze(net, torch.randn(3, 6)).after["add"] == 0


def test_a_shared_weight_is_folded_for_each_use():
    net = Net(lambda m, x: (m.a(x) * 2, m.a(x.relu()) * 5, m.a(x.sin())), a=nn.Conv2d(4, 4, 1))
    assert freeze(net, torch.randn(2, 4, 3, 3)).after["mul"] == 0


def test_a_shift_leaves_the_weight_shared():
    net = Net(lambda m, x: m.a(x) + 2, a=nn.Linear(6, 4))
    gm = freeze(net, torch.randn(3, 6)).gm
    assert net.a.weight.data_ptr() in {buffer.data_ptr() for buffer in gm.buffers()}


NEAR_MISSES = {
    "along the width": (lambda y, c: y * c.view(4), "more than the channels"),
    "along the batch": (lambda y, c: y * c.view(4, 1, 1, 1), "more than the channels"),
    "broadcasting the result": (lambda y, c: y * c.view(1, 1, 4, 1, 1), ""),
    "dividing the constant": (lambda y, c: c / y, ""),
    "rounding division": (lambda y, c: torch.div(y, c, rounding_mode="floor"), ""),
    "by zero": (lambda y, c: y / (c * 0), "not finite"),
    "minus infinity": (lambda y, c: y - torch.inf, "not finite"),
    "second user": (lambda y, c: (y * c, y), "other users"),
    "channels reshaped": (lambda y, c: y.reshape(2, 4, 8, 4) * c, ""),
    "to float64": (lambda y, c: y + c.double(), "more precision"),
    "narrowed first": (lambda y, c: (y.bfloat16() * 3).float(), ""),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    operation, reason = NEAR_MISSES[name]
    net = Net(lambda m, x: operation(m.a(x), m.c), a=nn.Conv2d(4, 4, 3), c=torch.rand(4, 1, 1) + 1)
    freeze(net, torch.randn(4, 4, 6, 6))
    assert not applied("fold_conv")
    assert reason in declined("fold_conv")


def test_a_bias_from_the_caller_stays():
    net = Net(lambda m, x, b: F.conv2d(x, m.w, b) * 2, w=torch.randn(4, 4, 3, 3))
    assert freeze(net, torch.randn(2, 4, 6, 6), torch.randn(4)).after["mul"] == 1
    assert "not a constant" in declined("fold_conv")


def test_a_bias_per_row_stays():
    net = Net(lambda m, x: torch.addmm(m.b, x, m.w) * 2, w=torch.randn(6, 4), b=torch.randn(3, 4))
    assert freeze(net, torch.randn(3, 6)).after["mul"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_once(dtype):
    net = Net(lambda m, x: m.bn(m.a(x)) * 1.37 / 3, a=nn.Conv2d(8, 4, 3), bn=batch_norm(4)).to(
        dtype
    )
    _, after, gm = freeze(net, torch.randn(2, 8, 5, 5, dtype=dtype), tolerance=3e-2)
    assert after["arithmetic"] == after["convert_element_type"] == 0

    exact = copy.deepcopy(net).double()
    scale = exact.bn.weight / (exact.bn.running_var + exact.bn.eps).sqrt() * 1.37 / 3
    (weight,) = (buffer for buffer in gm.buffers() if buffer.dim() == 4)
    # Rounding twice changes about a quarter of them; float32 arithmetic moves the odd tie.
    assert (weight != (exact.a.weight * scale.view(4, 1, 1, 1)).to(dtype)).float().mean() < 0.01


@pytest.mark.parametrize(
    ("factor", "choice", "left"), [(0.3, None, 9), (0.25, None, 0), (0.3, True, 0)]
)
def test_a_deep_bfloat16_model_is_rounded_again_only_on_request(factor, choice, left):
    blocks = [Net(lambda m, x: m.a(x) * factor, a=nn.Linear(4, 4)) for _ in range(9)]
    net, x = nn.Sequential(*blocks).bfloat16(), torch.randn(3, 4).bfloat16()
    assert freeze(net, x, tolerance=2e-2, fold_linear=choice).after["mul"] == left


def test_batch_norms_that_stay_become_one_scale_and_one_shift():
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), batch_norm(4), nn.ReLU()) for _ in range(9)]
    net, x = nn.Sequential(*blocks).bfloat16(), torch.randn(2, 4, 3, 3).bfloat16()
    after = freeze(net, x, tolerance=3e-2).after
    assert (after["mul"], after["add"], after["arithmetic"]) == (9, 9, 18)
    assert "cost accuracy" in declined("fold_conv")


@pytest.mark.parametrize(("factor", "reason"), [(3e5, "not finite"), (1e-6, "too small")])
def test_float16_range_is_respected(factor, reason):
    net = Net(lambda m, x: m.a(x) * factor, a=nn.Linear(4, 4, bias=False)).half()
    freeze(net, torch.randn(3, 4).half() * (1e-2 if factor > 1 else 1e3))
    assert reason in declined("fold_linear")


@pytest.mark.parametrize(("kind", "rewrite"), [("linear", "fold_linear"), ("conv1d", "fold_conv")])
def test_switching_off(kind, rewrite):
    assert freeze(*layer_net(kind, torch.mul), **{rewrite: False}).after["mul"] == 1
    assert declined(rewrite) == "switched off"


def test_casts_that_change_nothing_go():
    net = Net(lambda m, x: x.sin().double().float().cos())
    before, after, _ = freeze(net, torch.randn(4))
    assert (before["convert_element_type"], after["convert_element_type"]) == (2, 0)


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x.half().float().cos(), lambda m, x: x.double().float()],
    ids=["rounds", "copies the input"],
)
def test_casts_that_matter_stay(function):
    assert freeze(Net(function), torch.randn(4)).after["convert_element_type"] == 2


@pytest.mark.parametrize(("rows", "left"), [(slice(-1), 0), (slice(1, None), 1)], ids=str)
def test_a_fold_passes_the_slice_that_undoes_padding(rows, left):
    net = Net(lambda m, x: m.a(x)[rows, :] * m.c, a=nn.Linear(6, 4), c=torch.randn(4))
    assert freeze(net, torch.randn(4, 6)).after["mul"] == left


@pytest.mark.slow
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_product_whose_rows_inductor_pads(device):
    net, x = Net(lambda m, x: m.a(x) * 3, a=nn.Linear(8, 8)), torch.randn(3, 8)
    with ifp.enable(), torch.no_grad():
        assert_matches(torch.compile(net, options={"force_shape_pad": True})(x), net(x))
    assert applied("fold_linear") == 1
