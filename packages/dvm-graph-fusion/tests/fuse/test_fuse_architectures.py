"""Popular architectures match eager when fused, and lose most elementwise and reduction calls."""

import pytest
import torch
from architectures import GOAL, MODES, compare
from aten_calls import count_calls
from support import DEVICES
from tiny_models import ARCHITECTURES, TRANSFORMERS
from torch.nn import functional

# (name, mode): why it keeps more of its calls. It must match eager all the same.
BELOW_THE_GOAL = {
    ("gpt_neox", "training"): "autograd adds up the gradients of the cache that it returns",
    ("bloom", "training"): "its GELU is a custom autograd.Function",
    ("deberta_v2", "inference"): "in transformers 5.17, it calls TorchScript functions",
    ("deberta_v2", "training"): "likewise",
    ("wav2vec2", "training"): "it sets requires_grad, and masks with NumPy's generator",
}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_eager_in_fewer_calls(name, mode, device):
    result = compare(name, mode, device)
    if (name, mode) not in BELOW_THE_GOAL:
        assert result.share_removed >= GOAL, result.explanation
        # A CUDA graph hides regions and ATen calls alike, so only the CPU's count proves fusion.
        assert result.fused.regions or device == "cuda"


def test_at_least_24_transformers_are_held_to_the_goal():
    assert all(name in ARCHITECTURES and mode in MODES for name, mode in BELOW_THE_GOAL)
    assert len(TRANSFORMERS) >= 30
    assert len(TRANSFORMERS.keys() - {name for name, _ in BELOW_THE_GOAL}) >= 24


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x + 1).relu_().mean(), ["add", "relu_", "mean"]),
        (lambda x: x.float().contiguous().reshape(-1), []),
        (lambda x: x.half().t().contiguous(), ["_to_copy", "clone"]),
        (lambda x: functional.linear(x, x, x[0]), []),
        (lambda x: functional.layer_norm(x, [4]).softmax(0), ["native_layer_norm", "_softmax"]),
        (
            lambda x: torch.autograd.grad(x.requires_grad_().tanh().softmax(0), x, x),
            ["tanh", "_softmax", "_softmax_backward_data", "tanh_backward"],
        ),
    ],
    ids=["outermost", "no copy", "copies", "inside a product", "composite", "backward"],
)
def test_what_counts_as_a_call(function, expected):
    x = torch.randn(4, 4)
    _, calls = count_calls(lambda: function(x))
    assert list(calls.ops.elements()) == expected
