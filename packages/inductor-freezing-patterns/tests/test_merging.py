import pytest
import torch
from helpers import Net, applied, declined, freeze
from torch import nn

pytestmark = pytest.mark.usefixtures("device")


def parallel(*layers, then=lambda outputs: outputs):
    return Net(lambda m, x: then([layer(x) for layer in m.layers]), layers=nn.ModuleList(layers))


@pytest.mark.parametrize("biases", ["11", "00", "01", "101", "0000", "1111111"])
def test_any_number_of_linears(biases):
    layers = [nn.Linear(6, (3, 8, 1)[i % 3], bias=bias == "1") for i, bias in enumerate(biases)]
    before, after, _ = freeze(parallel(*layers), torch.randn(2, 3, 6))
    assert (before["linear"], after["linear"]) == (len(biases), 1)
    assert after["addmm"] == ("1" in biases)


def test_alpha_beta_and_broadcast_biases():
    net = Net(
        lambda m, x: (
            torch.addmm(m.a, x, m.w, alpha=3, beta=0.5),
            torch.addmm(m.b, x, m.v, alpha=-1),
            torch.addmm(m.c, x, m.w),
        ),
        a=torch.randn(1, 4),
        b=torch.randn(1),
        c=torch.randn(()),
        w=torch.randn(6, 4),
        v=torch.randn(6, 5),
    )
    assert freeze(net, torch.randn(3, 6)).after["linear"] == 1


def test_views_that_leave_the_graph_keep_their_strides_and_memory():
    net = parallel(nn.Linear(6, 8), nn.Linear(6, 4), then=lambda ys: [y.t()[1:3] for y in ys])
    x = torch.randn(5, 6)
    first, second = freeze(net, x).gm(x)
    assert applied("merge_linears") == 1
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_inner_results_are_not_copied():
    net = parallel(nn.Linear(6, 4), nn.Linear(6, 4), then=lambda ys: ys[0].sin() * ys[1])
    after = freeze(net, torch.randn(5, 6)).after
    assert (after["linear"], after["clone"]) == (1, 0)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("cls", [nn.Conv2d, nn.ConvTranspose2d])
def test_convs_of_one_geometry(cls, groups, memory_format):
    layers = [cls(4, width, 3, 2, 1, groups=groups, bias=width > 2) for width in (6, 2, 8)]
    net = parallel(*layers).to(memory_format=memory_format)
    before, after, _ = freeze(net, torch.randn(2, 4, 5, 5), merge_convs=True)
    assert (before["convolution"], after["convolution"]) == (3, 1)


def test_convs_with_different_activations_merge_by_default_only_on_a_gpu(device):
    net = parallel(nn.Conv2d(4, 2, 1), nn.Conv2d(4, 2, 1), then=lambda ys: ys[0].relu() * ys[1])
    after = freeze(net, torch.randn(2, 4, 3, 3)).after
    assert after["convolution"] == (2 if device == "cpu" else 1)


def test_a_common_relu_moves_in_front_of_the_slices():
    net = parallel(nn.Conv2d(4, 2, 1), nn.Conv2d(4, 3, 1), then=lambda ys: [y.relu() for y in ys])
    after = freeze(net, torch.randn(2, 4, 3, 3), merge_convs=True).after
    assert after["convolution"] == after["relu"] == 1


@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(4, 3), (2, 3, 4)), (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5))],
    ids=["linear", "conv"],
)
def test_summed_layers_become_one_of_the_same_width(make, shape):
    net = parallel(make(), make(), make(), then=lambda ys: ys[0] + ys[1] + ys[2])
    after = freeze(net, torch.randn(shape)).after
    assert (after["linear"] + after["convolution"], after["add"], after["slice"]) == (1, 0, 0)


@pytest.mark.parametrize(
    "then",
    [lambda ys: torch.add(*ys, alpha=2), lambda ys: (ys[0] + ys[1], ys[0])],
    ids=["alpha", "second user"],
)
def test_other_sums_stay(then):
    net = parallel(nn.Linear(4, 3), nn.Linear(4, 3), then=then)
    assert freeze(net, torch.randn(2, 4)).after["add"] == 1


@pytest.mark.parametrize(
    "change", [{"kernel_size": 1}, {"stride": 2}, {"padding": 1}, {"dilation": 2}, {"groups": 2}]
)
def test_convs_of_another_geometry_stay(change):
    net = parallel(nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, **{"kernel_size": 3, **change}))
    assert freeze(net, torch.randn(2, 4, 7, 7), merge_convs=True).after["convolution"] == 2


def test_other_inputs_and_weights_from_the_caller_stay():
    net = Net(lambda m, x, w: (m.a(x), m.b(x.relu()), x @ w), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    assert freeze(net, torch.randn(2, 4), torch.randn(4, 4)).after["linear"] == 3


def test_a_bias_from_the_caller_leaves_only_its_layer_out():
    net = Net(
        lambda m, x, bias: (torch.addmm(bias, x, m.w), m.a(x), m.b(x)),
        w=torch.randn(4, 4),
        a=nn.Linear(4, 4),
        b=nn.Linear(4, 4),
    )
    assert freeze(net, torch.randn(2, 4), torch.randn(4)).after["linear"] == 2


def test_an_output_read_through_its_storage_stays():
    def then(ys):
        return [y.as_strided((2, 2), (1, 2), 1).sin() for y in ys]

    net = parallel(nn.Linear(4, 4), nn.Linear(4, 4), then=then)
    assert freeze(net, torch.randn(3, 4)).after["linear"] == 2
    assert "storage" in declined("merge_linears")


def test_switching_off():
    net = parallel(nn.Linear(4, 4), nn.Linear(4, 4))
    assert freeze(net, torch.randn(3, 4), merge_linears=False).after["linear"] == 2
