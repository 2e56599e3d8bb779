"""When a call is worth recording. It goes by counts alone, so that a seeded run repeats."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .errors import Reason

Signature = tuple[int, int]
"""A hash of the arguments' kinds, and one of their sizes."""

# A recording costs about what so many replays gain, or what is lost in the noise of so many calls.
REPLAYS_TO_PAY = 32
CALLS_TO_FORGIVE = 512
FREE_RECORDINGS = 6
# After each failure, a kind of call must recur so many times as often.
BACKOFF = 8
MAX_SIGHTINGS = 4096
MAX_REMEMBERED = 1024


class Failure(NamedTuple):
    times: int
    reason: Reason
    is_churn: bool
    """Its recordings succeed, but are not replayed."""


class Policy:
    def __init__(self, retries: bool) -> None:
        """A first call may set things up. One that ``retries`` then records its second."""
        self.failures: dict[int, Failure] = {}
        self.last_failure: Failure | None = None
        """Unless some call has been recorded."""
        self._sightings: dict[Hashable, int] = {}
        self._tried: dict[int, None] = {}
        self._retries = retries
        self._is_due = True
        self._debt = 0.0

    def earns(self, signature: Signature) -> bool:
        """For a call that no recording fits."""
        kind = signature[0]
        self._debt = max(0.0, self._debt - 1 / CALLS_TO_FORGIVE)
        # A new kind of call is tried whatever its sizes, to learn if its parts should be.
        key = signature if kind in self._tried else kind
        seen = _remember(self._sightings, key, self._sightings.get(key, 0) + 1)
        needed = 2 ** max(1, min(int(self._debt) - FREE_RECORDINGS + 2, 8))
        if failure := self.failures.get(kind):
            needed *= BACKOFF ** min(failure.times, 4)
        if not self._is_due and seen < min(needed, MAX_SIGHTINGS):
            return False
        self._is_due, self._sightings[key] = False, 0
        self._debt += 1
        _remember(self._tried, kind, None)
        return True

    def failed(self, signature: Signature, reason: Reason, is_alone: bool, is_churn: bool) -> None:
        """``is_alone`` says that the callable has no recording."""
        before = self.failures.get(signature[0])
        failure = Failure(before.times + 1 if before else 1, reason, is_churn)
        _remember(self.failures, signature[0], failure)
        self.last_failure = failure if is_alone else None
        self._is_due, self._retries = self._retries and is_alone and not is_churn, False

    def recorded(self, signature: Signature) -> None:
        failure = self.failures.pop(signature[0], None)
        if failure and failure.is_churn:  # Only a replay ends that.
            self.failures[signature[0]] = failure._replace(times=failure.times + 1)
        self.last_failure = None

    def replayed(self, signature: Signature) -> None:
        if self._debt > 0:
            self._debt -= 1 / REPLAYS_TO_PAY
        if self.failures:
            self.failures.pop(signature[0], None)

    def failure_of(self, signature: Signature) -> Failure | None:
        return self.failures.get(signature[0], self.last_failure)


class FirstShapes:
    """Until one of a model's inputs has a shape again, no replay could gain, even of a part."""

    def __init__(self) -> None:
        self.calls = 0
        self._seen: dict[Hashable, None] = {}

    def are_all_new(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Of the tensors that are not on the CPU, if there are any."""
        self.calls += 1
        shapes = [
            (key, value.shape)
            for key, value in (*enumerate(args), *kwargs.items())
            if type(value) is torch.Tensor and not (value.is_cpu or value.is_nested)
        ]
        are_new = bool(shapes) and self._seen.keys().isdisjoint(shapes)
        for shape in shapes:
            _remember(self._seen, shape, None)
        return are_new


def _remember(table: dict[Any, Any], key: Hashable, value: Any) -> Any:
    if len(table) >= MAX_REMEMBERED and key not in table:
        table.pop(next(iter(table)), None)
    table[key] = value
    return value
