"""Hides nodes from one of PyTorch's passes."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any


@contextlib.contextmanager
def hidden(nodes: Collection[Any]) -> Iterator[None]:
    """A pass that looks up each node's op does not recognise these."""
    for node in nodes:
        node.target = functools.partial(node.target)
    try:
        yield
    finally:
        for node in nodes:
            node.target = node.target.func
