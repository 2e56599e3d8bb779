"""A fused model beside an unfused copy: making the pair, and comparing what they give."""

import copy
import random
from collections.abc import Mapping

import numpy as np
import torch

import dvm_graph_fusion as dvm

# A model that cannot be replayed lets its children try, one level for each call.
WARM_CALLS = 8
# Rounding errors are relative to the terms of a sum and not to its result, so they are measured
# against a tensor's largest element. This allows for a thousand roundings that all add up.
TOLERANCE = 1000 * torch.finfo(torch.float32).eps
# A gradient that is zero in exact arithmetic (a key's bias, a bias before a norm) holds only the
# rounding errors of others. No gradient is measured against less than this part of the largest.
GRADIENT_FLOOR = 0.01


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def generator_states(device):
    cuda = torch.cuda.get_rng_state() if device == "cuda" else None
    _, words, position, *_ = np.random.get_state()
    return hash(random.getstate()), hash((*words.tolist(), position)), torch.get_rng_state(), cuda


def twins(model):
    """The model, fused, and an unfused copy."""
    eager = copy.deepcopy(model)
    return dvm.fuse(model), eager


def leaves(value, path=""):
    """Pairs of a path and a tensor or plain value, also from within outputs and caches."""
    if isinstance(value, Mapping):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) and not callable(value):
        items = vars(value).items()
    else:
        yield path, value
        return
    yield path, type(value)
    for key, item in items:
        yield from leaves(item, f"{path}/{key}")


def magnitude(tensor):
    """The largest element, but for infinities and the huge numbers that masks use for them."""
    sizes = tensor.detach().abs()
    return sizes.where(sizes < 1e8, 0).max().item() if tensor.numel() else 0.0


def assert_matches(actual, expected, what="", floor=0.0):
    """The same structure, floats equal to rounding, and everything else equal."""
    actual, expected = dict(leaves(actual, what)), dict(leaves(expected, what))
    assert actual.keys() == expected.keys(), f"only one has {actual.keys() ^ expected.keys()}"
    for path, eager in expected.items():
        ours = actual[path]
        assert type(ours) is type(eager), f"{path}: {type(ours)}, not {type(eager)}"
        if not isinstance(eager, torch.Tensor):
            assert ours == eager, f"{path}: {ours}, not {eager}"
            continue
        assert ours.requires_grad == eager.requires_grad, f"{path}: requires_grad differs"
        allowed = TOLERANCE * max(magnitude(eager), floor) if eager.is_floating_point() else 0
        torch.testing.assert_close(
            ours, eager, rtol=0, atol=allowed, msg=lambda text, path=path: f"{path}: {text}"
        )


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_gradients_match(actual, expected, what="gradients"):
    largest = max(magnitude(gradient) for gradient in expected.values() if gradient is not None)
    assert_matches(actual, expected, what, GRADIENT_FLOOR * largest)
