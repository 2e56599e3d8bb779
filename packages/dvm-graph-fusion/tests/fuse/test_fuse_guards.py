"""What a replay skips is either guarded or refused."""

import collections
import contextvars
import dataclasses
import enum
import functools
import inspect
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
import warnings

import numpy
import pytest
import torch
import torch.nn.functional as F
from reported import replays, why_not
from support import assert_same
from torch import nn

import dvm_graph_fusion as dvm

LEVEL = contextvars.ContextVar("level", default=1.0)
SCALE = 2.0
LEFT, RIGHT = types.ModuleType("left"), types.ModuleType("right")
LEFT.rate = RIGHT.rate = 1.0
X = torch.tensor([-1.0, 0.5, 2.0])


class Slots:
    __slots__ = ("value",)


class Mode(enum.Enum):
    ONE, TWO = 1, 2


def scaled(x, by=2.0, *, shift=1.0):
    return x * by + shift


def changes():
    """A function, and what changes its result from outside."""
    this, patch = sys.modules[__name__], pytest.MonkeyPatch()
    holder, slots, local = (
        types.SimpleNamespace(rate=1.0, mode=Mode.ONE),
        Slots(),
        threading.local(),
    )
    slots.value = local.value = 1.0
    names, queue = {"a"}, collections.deque([1.0])
    ordered = collections.OrderedDict(a=1.0, b=2.0)
    module = types.ModuleType("settings")
    module.rate = 1.0
    weight, logger = torch.ones(3), logging.getLogger("dvm-test")
    cached = functools.lru_cache(lambda: holder.rate)
    table = {id(weight): 3.0}

    class Base:
        rate, rates = 1.0, [1.0]

        def __call__(self, x):
            return x * self.rate

    class Derived(Base):
        @property
        def first(self):
            return self.rates[0]

    one = Derived()

    def clear_cache():
        holder.rate = 5.0
        cached.cache_clear()

    def set_to(owner, name, value):
        return lambda: patch.setattr(owner, name, value, raising=False)

    return patch, {
        "a global": (lambda x: x * SCALE, set_to(this, "SCALE", 3.0)),
        "the sign of a zero": (lambda x: x / (holder.rate - 1), set_to(holder, "rate", 1)),
        "a builtin": (lambda x: x * abs(-2), set_to(this, "abs", lambda n: n)),
        "an enum": (lambda x: x * holder.mode.value, set_to(holder, "mode", Mode.TWO)),
        "a member's attribute": (
            lambda x: x * getattr(Mode.ONE, "rate", 1),
            set_to(Mode.ONE, "rate", 2),
        ),
        "one of two modules": (
            lambda x: x * (LEFT if len(x) else RIGHT).rate,
            set_to(LEFT, "rate", 2),
        ),
        "a logger's level": (
            lambda x: x * logger.getEffectiveLevel(),
            set_to(logger.parent, "level", 5),
        ),
        "a signature": (
            lambda x: x * inspect.signature(scaled).parameters["by"].default,
            set_to(scaled, "__defaults__", (3.0,)),
        ),
        "a slot": (lambda x: x * slots.value, set_to(slots, "value", 2.0)),
        "a thread's own": (lambda x: x * local.value, set_to(local, "value", 2.0)),
        "a context variable": (lambda x: x * LEVEL.get(), lambda: LEVEL.set(LEVEL.get() + 1)),
        "a set": (lambda x: x * ("b" in names), lambda: names.add("b")),
        "a deque": (lambda x: x * queue[0], lambda: queue.appendleft(2.0)),
        "an order": (lambda x: x * next(iter(ordered.values())), lambda: ordered.move_to_end("a")),
        "a module in a closure": (lambda x: x * module.rate, set_to(module, "rate", 2.0)),
        "a default": (scaled, set_to(scaled, "__defaults__", (3.0,))),
        "a keyword's default": (scaled, lambda: patch.setitem(scaled.__kwdefaults__, "shift", 5)),
        "code": (
            lambda x: scaled(x),
            set_to(scaled, "__code__", (lambda x, by, *, shift: -x).__code__),
        ),
        "a function's attribute": (
            lambda x: x * getattr(scaled, "rate", 1),
            set_to(scaled, "rate", 2),
        ),
        "a tensor's attribute": (
            lambda x: x * getattr(weight, "rate", 1),
            set_to(weight, "rate", 2),
        ),
        "a base class": (one, set_to(Base, "rate", 2.0)),
        "an override": (one, set_to(Derived, "__call__", lambda _, x: -x)),
        "a list in a class": (lambda x: x * one.first, lambda: Base.rates.insert(0, 2.0)),
        "a computed name": (
            lambda x: x * getattr(one, "rate" + "s"[: len(x)])[0],
            lambda: Base.rates.insert(0, 2.0),
        ),
        "a torch function": (lambda x: F.relu(x), set_to(torch, "relu", torch.tanh)),
        "a tensor's method": (lambda x: x.sin(), set_to(torch.Tensor, "sin", torch.Tensor.cos)),
        "the environment": (
            lambda x: x * len(os.environ.get("DVM_TEST", "")),
            lambda: patch.setenv("DVM_TEST", "a"),
        ),
        "a memoised value": (lambda x: x * cached(), clear_cache),
        "a table by id": (
            lambda x: x * table.get(id(weight)),
            lambda: table.update({id(weight): 4.0}),
        ),
        "a gradient": (
            lambda x: x if weight.grad is None else x * weight.grad,
            set_to(weight, "grad", X),
        ),
        "a tensor's data": (lambda x: x * weight, lambda: setattr(weight, "data", torch.zeros(1))),
        "the default dtype": (
            lambda x: x * torch.ones(3),
            lambda: torch.set_default_dtype(torch.float64),
        ),
    }


@pytest.mark.parametrize("name", changes()[1])
def test_a_change_is_seen(name):
    patch, cases = changes()
    function, change = cases[name]
    fused = dvm.fuse(function)
    try:
        for stage in range(2):
            for _ in range(5):  # The last takes the guards' shortcut.
                before = replays()
                assert_same(fused(X), function(X))
            assert replays() == before + 1, why_not()
            if stage == 0:
                change()
    finally:
        patch.undo()
        torch.set_default_dtype(torch.float32)


def test_an_argument_that_a_table_knows_by_its_id():
    known = torch.ones(3)
    table = {id(known): 5.0}
    fused = dvm.fuse(lambda x: x * (5.0 if id(x) in table else 1.0))
    for x in [X, X, X, known, known, known, X]:
        assert_same(fused(x), x * table.get(id(x), 1.0))
    assert replays() == 4


def refusals():
    log, counter, array, lock = [], itertools.count(), numpy.ones(3), threading.Lock()
    holder, tagged, name = types.SimpleNamespace(last=X), torch.ones(1), "last"
    tagged.last = X + 1

    def under_lock(x):
        with lock:
            return x * 2

    def replace(x):
        holder.last = holder.last + 1
        return x * 2

    def import_inside(x):
        import time

        return x * time.time()

    return {
        "changes log": lambda x: (log.append(1), x * 2)[1],
        "changes holder.last": replace,
        "changes tagged.last": lambda x: setattr(tagged, name, x * 2),
        "counter is a count": lambda x: x * next(counter),
        "array is a ndarray": lambda x: x * float(array[0]),
        "lock is a lock": under_lock,
        "time.time is native": import_inside,
        "time.perf_counter is native": lambda x: x * next(iter(time.perf_counter, None)),
        "random.random is native": lambda x: x * random.random(),
        "print is native": lambda x: print(end="") or x * 2,
        "warnings.warn is native": lambda x: warnings.warn("hm", stacklevel=1) or x * 2,
        "globals is native": lambda x: x * globals()["SCALE"],
        "id is native": lambda x: x * (id(x) % 7),
        "any attribute of the module time": lambda x: (
            x * getattr(time, f"{'ti'}me"[: len(x) + 1])()
        ),
        "tensor's numpy": lambda x: x * x.numpy()[0],
        "tensor's data_ptr": lambda x: x * (x.data_ptr() % 3),
        "tensor's tensor": lambda x: torch.tensor([x[0], x[1]]),
        "tensor's tensor_split": lambda x: x.tensor_split((x[:2] > 0).long())[1],
        "tensor's requires_grad_": lambda x: (x * 2).requires_grad_(),
        "requires a gradient": lambda x: x * torch.ones(3, requires_grad=True),
        "depends on a tensor's values": lambda x: x[x > 0],
        "depends on a random draw": lambda x: x * 2 if torch.rand(()) < 2 else x,
        "cannot be rebuilt": lambda x: lambda: x * 2,
    }


@pytest.mark.filterwarnings("ignore:hm")
@pytest.mark.parametrize("reason", refusals())
def test_what_is_not_understood_runs_eagerly(reason):
    fused = dvm.fuse(refusals()[reason])
    for _ in range(4):
        fused(X)
    assert replays() == 0
    assert reason in why_not()
    (entry,) = dvm.report().callables
    assert all(one.subject.startswith(f"{__file__}:") for one in entry.reasons)


def test_a_silent_logger_is_replayed_until_it_speaks(caplog):
    logger = logging.getLogger("dvm-test")
    fused = dvm.fuse(lambda x: logger.info("called") or x * 2)
    for _ in range(4):
        fused(X)
    assert replays() == 2
    with caplog.at_level(logging.INFO, "dvm-test"):
        for _ in range(5):
            fused(X)
    assert len(caplog.records) == 5


def test_results_are_rebuilt():
    @dataclasses.dataclass(slots=True)
    class Output:
        first: object
        rest: object

    Pair = collections.namedtuple("Pair", "a b")
    kept = [1]

    def function(x):
        shared = [x * 2]
        shared.append(shared)
        return Output(
            Pair(shared, shared), {"max": x.max(0), "kept": kept, "x": x, "size": x.shape}
        )

    fused = dvm.fuse(function)
    results = [fused(x) for x in (X, X + 1, X + 2)]
    assert replays() == 2
    for number, result in enumerate(results):
        assert type(result) is Output and type(result.first) is Pair
        assert result.first.a is result.first.b is result.first.a[1]
        assert result.rest["kept"] is kept and result.rest["size"] == X.shape
        assert_same(result.first.a[0], (X + number) * 2)
        assert_same(result.rest["max"].values, X.max() + number)
    assert results[0].rest["x"] is X


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_fast_paths_are_kept(mode):
    """With a padding mask, the fast path gives zeros where the slow one does not."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with mode(), warnings.catch_warnings(action="ignore"):
        expected = model(x, src_key_padding_mask=padding), model(x)
        dvm.fuse(model)
        for _ in range(12):
            assert_same((model(x, src_key_padding_mask=padding), model(x)), expected)
    assert replays()


def test_the_default_device_is_guarded():
    fused = dvm.fuse(lambda: torch.ones(2) * 2)
    for device in ["cpu"] * 2 + ["meta"] * 3:
        with torch.device(device):
            assert fused().device.type == device
    assert replays() == 2 and fused().device.type == "cpu"
