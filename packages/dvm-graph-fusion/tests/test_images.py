"""Convolutional nets: channels-last between convolutions, and max pooling."""

import copy
import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, FLOATS, Fused, assert_same, check, fused_ops, sample
from torch import nn

import dvm_graph_fusion as dvm

ALWAYS = {"channels_last": True}
# Convolutions in two layouts add their products in different orders.
CONVOLVED = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        # The norm would cancel a bias, whose gradient would then be rounding noise alone.
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.second, self.middle = nn.Conv2d(8, 8, 3, padding=1), middle

    def forward(self, x):
        x = self.norm(self.first(x)).relu()
        return self.second(self.middle(x))


def convolved_layouts(function, *args):
    """For each forward convolution that runs, whether its image is channels-last."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function(*args)
    with tempfile.TemporaryDirectory() as folder:  # in torch 2.11, only the trace has strides
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    convolutions = [event for event in events if event["name"] == "aten::convolution"]
    convolutions.sort(key=lambda event: event["ts"])
    return [event["args"]["Input Strides"][0][1] == 1 for event in convolutions]


def step(forward, model, x):
    torch.manual_seed(1)
    result = forward(x)
    weights = torch.linspace(-1, 1, result.numel(), device=x.device).view_as(result)
    gradients = torch.autograd.grad(result, [x, *model.parameters()], weights)
    return result, gradients, list(model.buffers())


MIDDLES = {
    "pooling": lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 2),
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "cat and pad": lambda x: F.pad(torch.cat([x, -x], 2), (1, 0, 2, 0)),
    "view": lambda x: x.view(-1, 2, 4, *x.shape[2:]).transpose(1, 2).reshape(x.shape),
    "as_strided": lambda x: x.as_strided((2, 8, 4, 4), (128, 16, 4, 1)),
    "dropout": lambda x: F.dropout(x, 0.5),
    "group norm": lambda x: F.group_norm(x, 2),
    "upsampling": lambda x: F.interpolate(x, scale_factor=2),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("middle", MIDDLES)
def test_training_in_channels_last_gives_eagers_values_and_strides(middle, device):
    eager = Net(MIDDLES[middle]).to(device)
    ours, x = copy.deepcopy(eager), sample((2, 3, 10, 12), device=device).requires_grad_()
    run = torch.compile(ours, backend="dvm", options=ALWAYS, fullgraph=True)
    assert_same(step(run, ours, x), step(eager, eager, x), **CONVOLVED)
    assert convolved_layouts(run, x) == [True, True]


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_channels_last_with_dynamic_sizes(device):
    model = Net(MIDDLES["gate"]).to(device).eval()
    run = torch.compile(model, backend="dvm", options=ALWAYS, dynamic=True)
    for shape in ((2, 3, 9, 11), (5, 3, 6, 4)):
        x = sample(shape, device=device)
        assert_same(run(x), model(x), **CONVOLVED)
    assert convolved_layouts(run, x) == [True, True]


@torch.no_grad()
def test_channels_last_keeps_writes_to_inputs_and_other_layouts():
    def function(x, total, weight, flat_weight):
        total += F.conv2d(x, weight).relu()
        return F.conv2d(total.transpose(2, 3), weight), F.conv1d(x[0], flat_weight)

    args = sample((2, 4, 6, 7)), sample((2, 4, 4, 5)), sample((4, 4, 3, 3)), sample((2, 6, 3))
    ours = copy.deepcopy(args)
    run = torch.compile(function, backend="dvm", options=ALWAYS)
    assert_same((run(*ours), ours), (function(*args), args), **CONVOLVED)
    assert convolved_layouts(run, *ours)[0]


@pytest.mark.parametrize(
    ("device", "dtype", "middle", "options", "converts"),
    [
        ("cpu", torch.float32, "gate", {"channels_last": False}, False),
        pytest.param("cuda", torch.bfloat16, "gate", {}, True, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, "group norm", {}, False, marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_channels_last_is_chosen_where_it_pays(device, dtype, middle, options, converts):
    model = nn.Sequential(Net(MIDDLES[middle]), nn.AdaptiveAvgPool2d(1)).to(device, dtype).eval()
    run = torch.compile(model, backend="dvm", options=options)
    run(x := sample((2, 3, 10, 12), dtype, device))
    assert convolved_layouts(run, x) == [converts] * 2


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "arguments", [(2,), (3, 2, 1), (3, 1, 1), ((2, 3), (1, 2), (1, 0), 1, True), (2, 1, 0, 2)]
)
def test_max_pooling_is_fused_with_what_follows(arguments, layout, dtype, machine):
    x = sample((2, 20, 9, 12), dtype, machine).contiguous(memory_format=layout)
    x[0, 1, 4, 4], x[1, :, :3, :3] = torch.nan, -torch.inf
    check(lambda x: -F.max_pool2d(x, *arguments), x, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pool", "dynamic", "reason"),
    [
        (lambda x: F.max_pool2d(x, 5), False, "a window of over 9 elements, or wide padding"),
        (lambda x: F.max_pool2d(x, 3, 2, 1), True, "a dynamic height or width"),
    ],
)
def test_other_max_pooling_stays_with_pytorch(pool, dynamic, reason):
    x = sample((2, 3, 10, 12))
    fused = Fused(pool, x, dynamic=dynamic)
    assert_same(fused(x), pool(x))
    assert fused.declined == [("aten.max_pool2d_with_indices.default", reason)]


def test_the_cpu_pools_integers():
    x = torch.randint(-(2**40), 2**40, (2, 3, 10, 12))
    fused = Fused(lambda x: -F.max_pool2d(x, 3, 2, 1), x)
    assert fused.left == []
    assert torch.equal(fused(x), -F.max_pool2d(x, 3, 2, 1))


def test_what_is_pooled_is_computed_once():
    x = sample((2, 3, 10, 12))
    pooled = torch.compile(lambda x: F.max_pool2d(x.exp(), 3, 2, 1) + 1, backend="dvm")
    assert_same(pooled(x), F.max_pool2d(x.exp(), 3, 2, 1) + 1)
    assert [len(region.ops) for region in dvm.report().regions] == [1, 2]
    assert "max_pool2d_with_indices" in fused_ops()
