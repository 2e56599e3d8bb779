"""The guards' shortcut is taken, and misses nothing that the whole walk would see."""

import sys
import types

import pytest
import torch
from reported import replays
from support import assert_same
from torch import nn

import dvm_graph_fusion as dvm
from dvm_graph_fusion._routes.fuse.modules import fused_of
from dvm_graph_fusion._targets.extension import native

X = torch.tensor([-1.0, 0.5, 2.0])
SCALE, STEP = 2.0, 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.part = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
        self.rates, self.other_rates = [1.5, 2.5], [1.5, 2.5]
        self.settings = types.SimpleNamespace(shift=1.0)

    def forward(self, x, rates=None, other=None):
        y = (other or self.part)(x) * self.rates[-1] * SCALE + self.settings.shift
        return y + (rates is self.rates) + (self.rates is self.other_rates)


class Other(types.SimpleNamespace):
    shift = property(lambda _: 7.0)


def assert_took_shortcuts(model, least):
    taken = native().count_shortcuts(fused_of(model).latest.guards.native)
    assert taken >= least if sys.version_info < (3, 13) else taken == 0


def agree(model, times, *args):
    for _ in range(times):
        assert_same(model(X, *args), model.forward(X, *args))


def renew_rate(model):
    """The new number is likely to get the address of the one before it."""
    for rate in (2.5, 4.0):
        model.rates[-1] = None
        model.rates[-1] = rate * 1.0
        agree(model, 3)


CHANGES = {
    "a list's item": lambda m: m.rates.__setitem__(-1, 3.0),
    "a list's length": lambda m: m.rates.append(3.0),
    "a number's value": renew_rate,
    "an alias": lambda m: setattr(m, "other_rates", m.rates),
    "a whole dict": lambda m: setattr(m.part[1], "__dict__", vars(nn.Tanh()) | {"forward": abs}),
    "a class": lambda m: setattr(m.part[1], "__class__", nn.Sigmoid),
    "another object": lambda m: setattr(m, "settings", Other()),
    "a hook": lambda m: m.part[0].register_forward_hook(lambda *call: -call[-1]),
    "a weight": lambda m: setattr(m.part[0], "weight", nn.Parameter(torch.eye(3))),
    "a freed part": lambda m: setattr(m, "part", nn.Sequential(nn.Linear(3, 3), nn.Tanh())),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name):
    model = dvm.fuse(Model())
    agree(model, 5)
    assert_took_shortcuts(model, 3)
    CHANGES[name](model)
    agree(model, 7)
    assert_took_shortcuts(model, 3)


def test_an_argument_that_the_model_also_holds():
    model = dvm.fuse(Model())
    agree(model, 5, [1.5, 2.5])
    assert_took_shortcuts(model, 3)
    agree(model, 1, model.rates)
    assert replays() == 4


def test_globals_that_change_at_every_call(monkeypatch):
    model = dvm.fuse(Model())
    for step in range(12):
        monkeypatch.setitem(globals(), "STEP", step)
        agree(model, 1)
    assert_took_shortcuts(model, 6)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    agree(model, 1)
    assert replays() == 11


def test_modules_that_take_turns_as_an_argument():
    model, others = dvm.fuse(Model()), [nn.Linear(3, 3) for _ in range(3)]
    for other in others * 4:
        agree(model, 1, None, other)
    assert_took_shortcuts(model, 6)
    assert replays() == 11
