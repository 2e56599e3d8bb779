"""How each frozen constant follows from the model's tensors, so that it can be made again."""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate

from .. import _compat

MAX_LITERAL_ELEMENTS = 4096

_serials = itertools.count()


class Recipe:
    """``function(*args, **kwargs)``, where the arguments are plain data and other recipes."""

    pieces: tuple["Source", ...] = ()
    """The tensors whose bytes, one after another, are the value, if it is such a merge."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.serial = next(_serials)
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        self.inputs = frozenset(leaf for leaf in leaves if isinstance(leaf, Recipe))
        self._sources: frozenset[Source] = frozenset().union(*(r.sources for r in self.inputs))

    @property
    def sources(self) -> frozenset["Source"]:
        return self._sources

    def __repr__(self) -> str:
        return f"<recipe {self.serial}>"


class Source(Recipe):
    """A tensor that is given, and only ever read."""

    def __init__(self, value: torch.Tensor) -> None:
        super().__init__(Source)
        self.value = value

    @property
    def sources(self) -> frozenset["Source"]:
        return frozenset([self])


_known: weakref.WeakValueDictionary[tuple[Any, str], Any] = weakref.WeakValueDictionary()


def derive(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Recipe:
    """A recipe. Equal ones are one object, in one graph and from graph to graph."""
    return _known.setdefault((function, repr((args, kwargs))), Recipe(function, *args, **kwargs))


def literal(tensor: torch.Tensor) -> Source:
    """A tensor written in the model's code. Each trace makes it anew, so equal ones are one."""
    with real_tensors():
        if tensor.layout != torch.strided or tensor.numel() > MAX_LITERAL_ELEMENTS:
            return Source(tensor.detach())
        form = tensor.dtype, tensor.device, tensor.shape, tensor.stride()
        return _known.setdefault((form, repr(tensor.tolist())), Source(tensor.detach()))


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute the same way during a compile as inside any later call."""
    with (
        _compat.no_tracing(),
        _compat.no_autocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def evaluate(
    wanted: Iterable[Recipe], known: Mapping[Recipe, Any] | None = None
) -> Iterator[tuple[Recipe, Any]]:
    """Yield each wanted value. Shared steps run once, and are freed after their last use."""
    known = known or {}
    wanted = set(wanted)
    needed, pending = set(wanted), list(wanted)
    uses: collections.Counter[Recipe] = collections.Counter()
    while pending:
        recipe = pending.pop()
        if recipe not in known:
            uses.update(recipe.inputs)
            pending.extend(recipe.inputs - needed)
            needed |= recipe.inputs

    values: dict[Recipe, Any] = {}
    for recipe in sorted(needed, key=lambda recipe: recipe.serial):
        if recipe in known:
            value = known[recipe]
        elif isinstance(recipe, Source):
            value = recipe.value
        else:
            args, kwargs = map_aggregate(
                (recipe.args, recipe.kwargs), lambda a: values[a] if isinstance(a, Recipe) else a
            )
            with real_tensors():
                value = recipe.function(*args, **kwargs)
            uses.subtract(recipe.inputs)
            for spent in recipe.inputs:
                if not uses[spent]:
                    del values[spent]
        if uses[recipe]:
            values[recipe] = value
        if recipe in wanted:
            yield recipe, value
