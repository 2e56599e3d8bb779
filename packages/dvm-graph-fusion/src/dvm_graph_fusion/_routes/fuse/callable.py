"""What happens at each call of something that is fused: a replay, a recording or an eager run."""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import _report
from ..._ledger import LEDGER
from ..._targets.extension import native
from ..defaults import checked_options, current_options
from .collector import collector_paused
from .errors import Reason, explain
from .policy import Policy, Signature
from .record.guards import path_text
from .record.objects import Transparent
from .record.settings import obstacle
from .record.varying import number_arguments
from .record.watching import Recorder, Root
from .recording import Recording
from .replay.runner import Miss, OtherBranch

MAX_RECORDINGS = 64
MAX_VARIANTS = 16
"""For one signature: other numbers, state, settings or branches."""
# A recording whose checks of values keep failing only wastes time.
SPARE_MISSES, MISSES_FOR_A_HIT = 16, 8
# A part that has only ever failed looks at few of its calls, as a model has many such parts.
MAX_SKIPPED = 15
SELDOM = 8

_NEW = Reason("its arguments are new, and have not come often enough to be recorded")
_TOO_SMALL = Reason("it has too few ops to gain")


class _Thread(threading.local):
    is_quiet = False
    """An outer call is being recorded, or is waiting to be. So the inner ones just run."""


THREAD = _Thread()


class Fused(Transparent):
    def __init__(self, name: str, location: str, options: Mapping[str, Any], is_root: bool) -> None:
        self.options, self.is_root = options, is_root
        self.tally = _report.tally(name, location)
        self.policy = Policy(retries=is_root)
        self.recordings: dict[Signature, tuple[Recording, ...]] = {}
        self.latest: Recording | None = None
        self.to_skip = 0
        """So many of the next calls are not looked at."""
        self._calls = self._failed = 0
        self._lock = threading.Lock()
        self._signature = native().hash_signature

    def call(self, owner: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """``owner`` is the function or the module, and ``run`` calls it eagerly."""
        self.tally.calls += 1
        if reason := obstacle():
            self.tally.note(reason)
            return run(*args, **kwargs)
        self._calls += 1
        root, latest = (owner, args, kwargs), self.latest
        # Most calls are like the last, and a small part cannot afford to look further.
        if not latest or latest.has_branches or (loaded := latest.guards.match(root)) is None:
            return self._search(root, run)
        try:
            result = latest.replay(root, loaded)
        except Miss as error:
            self._note_refusal(Reason(str(error)))
        else:
            self._note_hit(latest)
            return result
        return _quietly(run, args, kwargs)

    def is_too_soon(self, root: Root) -> bool:
        """Whether to wait with its first recording."""
        return False

    def leave_to_parts(self, owner: Any, may_pay: bool) -> None:
        """Called after each failure."""

    def foreseen_failure(self, signature: Signature) -> Reason | None:
        """Why this call is not worth watching, if that is known."""
        return None

    def _search(self, root: Root, run: Callable[..., Any]) -> Any:
        _, args, kwargs = root
        signature = self._signature(
            torch.Tensor, torch.nn.Module, torch.is_grad_enabled(), kwargs, args
        )
        variants, miss, self.latest = self.recordings.get(signature, ()), None, None
        for recording in variants:
            if (loaded := recording.guards.match(root)) is None:
                continue
            try:
                result = recording.replay(root, loaded)
            except OtherBranch as error:
                miss = Reason(str(error))
                self._note_miss(root, signature, recording, miss)
                continue
            except Miss as error:
                self._note_refusal(Reason(str(error)))
                break
            self._note_hit(recording)
            return result
        else:
            return self._without_replay(root, run, signature, miss)
        return _quietly(run, args, kwargs)

    def _note_hit(self, recording: Recording) -> None:
        recording.hits += 1
        recording.used_at, self.latest = self._calls, recording
        self.policy.replayed(recording.signature)
        self.tally.replayed += 1

    def _without_replay(
        self, root: Root, run: Callable[..., Any], signature: Signature, miss: Reason | None
    ) -> Any:
        if self.is_too_soon(root):
            self.tally.note(*_NEW)
            return _quietly(run, root[1], root[2])
        with self._lock:
            is_earned = self.policy.earns(signature)
        if is_earned and (reason := self.foreseen_failure(signature)):
            self._fail(root, signature, reason)
            return _quietly(run, root[1], root[2])
        if is_earned:
            return self._record(root, run, signature, miss)
        failure = self.policy.failure_of(signature)
        self.tally.note(*(failure.reason if failure else miss or self._why_new(root, signature)))
        # Parts that would run so seldom, as for a prompt before many steps, cannot pay.
        self._failed += bool(failure)
        if failure and not (self.recordings and self._failed * SELDOM < self._calls):
            if not (self.is_root or self.recordings):
                self.to_skip = min(self._calls // 4, MAX_SKIPPED)
            return run(*root[1], **root[2])
        return _quietly(run, root[1], root[2])

    def _why_new(self, root: Root, signature: Signature) -> Reason:
        if variants := self.recordings.get(signature):
            return Reason(f"{path_text(variants[0].guards.difference(root))} has changed")
        return _NEW

    def _record(
        self, root: Root, run: Callable[..., Any], signature: Signature, miss: Reason | None
    ) -> Any:
        variants, numbers = self.recordings.get(signature, ()), number_arguments(*root[1:])
        changing = {k for k in numbers if any(r.numbers.get(k) != numbers[k] for r in variants)}
        # Recordings that are never replayed are as bad as none.
        churn = (
            (miss or self._why_new(root, signature))
            if sum(not r.hits for r in variants) > 1
            else None
        )
        recorder = Recorder(root, changing)
        try:
            with collector_paused():
                is_worth_watching = recorder.begin()
            if not is_worth_watching:
                self._fail(root, signature, recorder.finish(None))
                return run(*root[1], **root[2])
            THREAD.is_quiet = True
            try:
                # A finalizer would pass for the call's own code, at a time that nobody can repeat.
                with collector_paused():
                    result = recorder.watch(run)
            except BaseException:
                self.tally.note("it raised an error")
                raise
            finally:
                THREAD.is_quiet = False
            recorded = recorder.finish(result)
        finally:
            recorder.close()
        if isinstance(recorded, Reason):
            self._fail(root, signature, recorded)
            return result
        try:
            options = checked_options({**vars(current_options()), **self.options})
            self._keep(root, signature, Recording(recorded, signature, numbers, options), churn)
        except Exception as error:
            self._fail(root, signature, Reason(explain(error)))
        return result

    def _keep(self, root: Root, signature: Signature, recording: Recording, churn: Any) -> None:
        if not (self.is_root or recording.pays):
            self._fail(root, signature, _TOO_SMALL)
            return
        if self.function is not None:
            recording.prepare(root)
        recording.used_at, self.latest = self._calls, recording
        with self._lock:
            others = sorted(self.recordings.get(signature, ()), key=lambda r: -r.used_at)
            self.recordings[signature] = (recording, *others[: MAX_VARIANTS - 1])
            every = [(key, one) for key, ones in self.recordings.items() for one in ones]
            if len(every) > MAX_RECORDINGS:
                self._drop(*min(every, key=lambda pair: pair[1].used_at))
        if churn:
            self._give_way(root, signature, churn, is_churn=True)
        else:
            self.policy.recorded(signature)
        self.tally.note("it was recorded")

    def _fail(self, root: Root, signature: Signature, reason: Any) -> None:
        self._note_refusal(reason)
        self._give_way(root, signature, reason, is_churn=False)

    def _note_refusal(self, reason: Reason) -> None:
        self.tally.note(*reason)
        if self.function is not None:  # Programs look for a function's here.
            LEDGER.declined(self.tally.name, f"ran eagerly: {reason.text}")

    def _give_way(self, root: Root, signature: Signature, reason: Reason, is_churn: bool) -> None:
        with self._lock:
            self.policy.failed(signature, reason, not self.recordings, is_churn)
        self.leave_to_parts(root[0], may_pay=reason is not _TOO_SMALL)

    def _note_miss(
        self, root: Root, signature: Signature, recording: Recording, miss: Reason
    ) -> None:
        recording.misses += 1
        if recording.misses > SPARE_MISSES + MISSES_FOR_A_HIT * recording.hits:
            with self._lock:
                self._drop(signature, recording)
            self._give_way(root, signature, miss, is_churn=True)

    def _drop(self, signature: Signature, recording: Recording) -> None:
        if rest := tuple(r for r in self.recordings.pop(signature, ()) if r is not recording):
            self.recordings[signature] = rest


def _quietly(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    THREAD.is_quiet = True
    try:
        return run(*args, **kwargs)
    finally:
        THREAD.is_quiet = False


def location_of(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else ""
