"""Dynamo's guards take 0.0 and -0.0 for one number, and so does the algebra of its symbols."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ... import _compat
from ..._ledger import LEDGER


def guard_signs_of_zeros() -> None:
    """For each zero that the graph of the frame that is being compiled has baked in."""
    if not (read := _compat.source_reader()):
        return
    for source in _compat.guarded_constants():
        for zero in _zeros(source, read(source)):
            _guard_sign(zero)
    for source in _compat.guarded_float_sources():
        _check_symbol(source, read)


def _zeros(source: Any, value: Any) -> Iterator[Any]:
    if isinstance(value, float) and value == 0:
        yield source
    elif type(value) in (tuple, list):
        for index, item in enumerate(value):
            yield from _zeros(_compat.item_source(source, index), item)


def _check_symbol(source: Any, read: Callable[[Any], Any]) -> None:
    value = read(source)
    if value != 0:
        return
    if math.copysign(1, value) < 0:
        LEDGER.declined("graph", "ran eagerly: tracing took -0.0 for 0.0")
        raise _compat.frame_skip("tracing took -0.0 for 0.0")
    _guard_sign(source)


def _guard_sign(source: Any) -> None:
    _compat.guard_equality(_compat.method_result_source(source, "hex"))
