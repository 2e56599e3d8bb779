"""``aot_compile`` saves AOTAutograd's result alone, without the checks that we put round it."""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any

from .. import overlap


def check_overlaps_when_loaded(compiled: Any, written: Collection[int]) -> None:
    if (serialize := getattr(compiled, "serialize", None)) is None:
        return

    def serialize_with_check() -> Any:
        entry = copy.copy(serialize())
        if entry is not None:
            entry.wrap_post_compile = functools.partial(_load, entry, written)
        return entry

    compiled.serialize = serialize_with_check


def _load(entry: Any, written: Collection[int], *args: Any) -> Callable[[list[Any]], Any]:
    compiled = type(entry).wrap_post_compile(entry, *args)
    overlaps = None

    @functools.wraps(compiled)
    def run(inputs: list[Any]) -> Any:
        nonlocal overlaps
        if overlaps is None:
            overlaps = overlap.overlap_check(inputs, written)
        # Dynamo's graph was not saved, so there is nothing to run eagerly.
        if overlaps(inputs):
            raise RuntimeError(f"The loaded function cannot take this call: {overlap.REASON}.")
        return compiled(inputs)

    return run
