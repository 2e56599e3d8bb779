"""Mistakes, and how they reach the user."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class UsageError(Exception):
    """Something that the user can put right; it is printed as one line."""

    def __init__(self, message: str, notes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.notes = list(notes)


def summary_of(error: BaseException) -> str:
    """Of a long message, the start and the end, where the advice usually is."""
    text = " ".join(str(error).split())
    if len(text) > 600:
        text = f"{text[:300]} ... {text[-300:]}"
    return f"{type(error).__name__}: {text}"


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Report whatever a library raises in the block as the cause of ``problem``."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{problem} ({summary_of(error)})") from error


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{module} is missing: install it, or torch-meta-patches[{extra}]")


def some_of(names: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
