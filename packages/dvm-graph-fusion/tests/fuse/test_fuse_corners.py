"""Uses in which a recording or a replay could differ from eager without anybody's noticing."""

import copy
import gc
import weakref

import pytest
import torch
from reported import replays
from support import assert_same, reasons
from torch import nn

import dvm_graph_fusion as dvm


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        with torch.enable_grad():
            return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def warm(model, *args):
    return [model(*args) for _ in range(4)][-1]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.GELU(), nn.Linear(3, 1))


def copied_into(x):
    y = torch.empty_like(x)
    return y.copy_(x.sin()) * x


@pytest.mark.parametrize(
    ("function", "is_replayed"),
    [
        (lambda x: (x - 1).pow_(2), True),
        (lambda x: (x - 1).square_(), True),
        (lambda x: (x.abs() + 1).polygamma_(1), True),
        (copied_into, True),
        (lambda x: torch.linalg.eigh(torch.eye(3) * x.sum()), True),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.sin()).conj()), False),
        (lambda x: torch.fft.hfft(x), False),
        (lambda x: torch.linalg.pinv(torch.complex(x, x.t().sin())).abs(), True),
        (lambda x: Reversed.apply(x) * 2, False),
    ],
)
def test_gradients(function, is_replayed):
    fused = dvm.fuse(Calling(function))
    for _ in range(4):
        x, outcomes = torch.randn(3, 3, requires_grad=True), []
        for one in (fused, function):
            y = one(x)
            y = y[0] if isinstance(y, tuple) else y
            outcomes.append((y, torch.autograd.grad(y.sum(), x)))
        torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    assert bool(replays()) == is_replayed


def test_a_varying_number_in_place():
    def function(x, n):
        return (x * 2).sub_(n) * x

    fused, x = dvm.fuse(function), torch.randn(3, requires_grad=True)
    for n in range(2, 9):
        assert_same(*[torch.autograd.grad(one(x, n / 10).sum(), x) for one in (fused, function)])
    assert replays() == 4 and "fuse" not in reasons()


def test_inference_mode_inside_leaves_the_thread_as_it_was():
    inner = Calling(lambda x: x.sin() * 2 + 1)
    outer = Calling(torch.inference_mode()(lambda x: inner(x)))
    outer.inner = inner
    x = torch.randn(3)
    assert_same(warm(dvm.fuse(outer), x), x.sin() * 2 + 1)
    assert replays() == 1


def test_a_compiled_part_is_still_compiled():
    graphs = []
    part = torch.compile(network(), backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(2, 3)
    assert_same(warm(dvm.fuse(nn.Sequential(nn.Identity(), part)), x), network()(x))
    assert len(graphs) == 1


def test_a_slice_of_layers_is_replayed_after_torch_compile_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    layers, x = network(), torch.randn(2, 3)
    fused = dvm.fuse(lambda x: layers[:2](x))
    for _ in range(3):
        assert_same(fused(x), layers[:2](x))
    assert replays() == 2


def test_a_module_that_the_call_initialises_again_loses_its_hooks_every_time():
    module = nn.Module()
    fused = dvm.fuse(lambda x: module.__init__() or x * 2 + 1)
    for _ in range(3):
        fused(torch.ones(2))
    module.register_state_dict_pre_hook(lambda *_: None)
    fused(torch.ones(2))
    assert not module._state_dict_pre_hooks


def test_weights_that_change_unseen_or_freeze_before_the_backward():
    outcomes = []
    for model in (dvm.fuse(network()), network()):
        x = torch.ones(2, 3).cumsum(1).requires_grad_()
        clipped, frozen = warm(model, x), model(x)
        model.requires_grad_(False)
        second = torch.autograd.grad(frozen.sum(), x, create_graph=True)
        for parameter in model.parameters():
            parameter.data.clamp_(-0.1, 0.1)
        outcomes.append((second, torch.autograd.grad(clipped.sum(), x)))
    assert_same(*outcomes, rtol=1e-3, atol=1e-6)
    assert replays() == 4


def test_a_second_backward_where_nothing_was_saved():
    weight = torch.zeros(3, requires_grad=True)
    y = warm(dvm.fuse(lambda x: (x + weight).sum()), torch.ones(3))
    y.backward(), y.backward()
    assert weight.grad.tolist() == [2] * 3 and replays() == 3


def test_a_class_of_its_own_does_not_keep_a_module_alive():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    warm(dvm.fuse(nn.Sequential(layer, nn.ReLU())), torch.randn(2, 3))
    layer = weakref.ref(layer)
    gc.collect()
    assert layer() is None and replays()


def test_a_copy_of_a_fused_method_belongs_to_the_copy():
    model, x = nn.Linear(3, 3, bias=False), torch.randn(3)
    model.forward = dvm.fuse(model.forward)
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight)
    assert warm(model, x).any() and not warm(twin, x).any()
    assert replays() == 7


def test_the_result_of_a_folded_product_is_no_view():
    linear, bias = dvm.fuse(torch.nn.Linear(4, 4, bias=False)), torch.ones(4, requires_grad=True)
    for _ in range(3):
        with torch.no_grad():
            result = linear(torch.ones(2, 3, 4))
        assert result.add_(bias).requires_grad
    assert replays() == 2
