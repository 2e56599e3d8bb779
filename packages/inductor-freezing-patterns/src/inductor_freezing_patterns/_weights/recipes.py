"""How each frozen constant follows from the model's tensors, so that it can be made again."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate

from .. import _compat

_serials = itertools.count()


class Recipe:
    """``function(*args, **kwargs)``, where the arguments are plain data and other recipes."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.serial = next(_serials)
        leaves: list[Any] = []
        map_aggregate((args, kwargs), leaves.append)
        self.inputs = frozenset(leaf for leaf in leaves if isinstance(leaf, Recipe))
        self.sources: frozenset[Source] = frozenset().union(*(r.sources for r in self.inputs))

    def __repr__(self) -> str:
        return f"<recipe {self.serial}>"


class Source(Recipe):
    """One of the model's own tensors, which is only ever read."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        # The alias keeps the storage alive, so no other storage can reuse the watched address.
        with real_tensors():
            self.alias = alias = tensor.detach()
        super().__init__(lambda: alias)
        self.sources = frozenset([self])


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
