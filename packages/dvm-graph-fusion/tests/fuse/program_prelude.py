"""The names that a generated program starts with. Every world runs this file anew."""

import collections
import contextvars
import copy  # noqa: F401
import dataclasses
import itertools
import random
import types

import torch
import torch.nn.functional as F  # noqa: F401
from torch import nn

SCALE = 0.5
ACTIVATION = torch.tanh
SETTINGS = {"mode": "sin", "terms": [0.25, {"gain": 0.5}], "skipped": {1}}
CONFIG = types.SimpleNamespace(depth=1, inner=types.SimpleNamespace(shift=0.25))
LEVEL = contextvars.ContextVar("level", default=0.5)
OFFSETS = torch.randn(4)
SIGNS = torch.tensor([2.0, -2.0, 2.0, 2.0])  # moves a tanh away from the kink of a ReLU
RANDOM, TICKS, GENERATOR = random.Random(0), itertools.count(), torch.Generator().manual_seed(0)
CALLS = 0
LOG = []  # of (name, value); emptied after every step
HANDLES = []

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class Box:
    first: object
    second: object = None


class Slotted:
    __slots__ = ("size",)

    def __init__(self):
        self.size = 0.5


SLOTTED = Slotted()


def make_closures():
    factor, ticks = 0.5, 0

    def scaled(x):
        return x * factor

    def set_factor(value):
        nonlocal factor
        factor = value

    def tick():
        nonlocal ticks
        ticks += 1
        return ticks

    return scaled, set_factor, tick


scaled, set_factor, tick = make_closures()


def shifted(x, by=0.25, *, sign=1):
    return x + by * sign


class Reversed(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(context, x):
        return x * 0.5

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Base(nn.Module):
    gain = 0.75

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4) / 4)
        self.bias = nn.Parameter(torch.randn(4) / 2)
        self.register_buffer("average", torch.randn(4))
        self.register_buffer("cache", torch.zeros(4, 4))
        self.register_buffer("steps", torch.tensor(0))
        self.plain = torch.randn(4)
        self.flag, self.amount, self.sizes = True, 0.5, [1, 2]
        self.calls, self.lazy, self.last = 0, None, None

    @property
    def half_amount(self):
        return self.amount / 2

    def method(self, x):
        return x.sin()


def log(name, value=None):
    LOG.append((name, value.detach().clone() if isinstance(value, torch.Tensor) else value))


def halve_input(module, args):
    return (args[0] * 0.5, *args[1:]) if args and isinstance(args[0], torch.Tensor) else None


def scale_output(module, args, output):
    return output * SCALE if isinstance(output, torch.Tensor) else None


def negate_gradients(module, inputs, outputs):
    return tuple(None if gradient is None else -gradient for gradient in inputs)


def halve(gradient):
    return gradient * 0.5


def logger(name):
    """A hook of any kind, which logs its last argument if that is a tensor."""
    return lambda *args: log(name, args[-1] if isinstance(args[-1], torch.Tensor) else None)


def remove_hooks():
    while HANDLES:
        HANDLES.pop().remove()
