"""What was fused and what was left out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ._ledger import LEDGER
from ._runtime.region import Region
from ._shared import reporting

_regions: dict[str, Region] = {}


MAX_REASONS = 32


class Tally:
    """The calls of one fused callable, or of the like layers of a model."""

    def __init__(self, name: str, location: str) -> None:
        self.name, self.location = name, location
        self.calls = self.replayed = 0
        self.reasons: dict[tuple[str, str], int] = {}

    def note(self, reason: str, location: str = "") -> None:
        """Why a call was not replayed."""
        key = (location or self.location, reason[: reporting.MAX_TEXT])
        if len(self.reasons) >= MAX_REASONS and key not in self.reasons:
            key = (self.location, "other reasons")
        self.reasons[key] = self.reasons.get(key, 0) + 1


_tallies: dict[tuple[str, str], Tally] = {}


def tally(name: str, location: str) -> Tally:
    found = _tallies.setdefault((name, location), Tally(name, location))
    if len(_tallies) > reporting.MAX_ENTRIES:
        _tallies.pop(next(iter(_tallies)), None)
    return found


@dataclass(frozen=True)
class Calls:
    """Of something given to ``fuse``, or of a part of it that was called on its own."""

    name: str
    calls: int
    replayed: int
    reasons: tuple[reporting.Entry, ...]
    """For the other calls. The subject is the user's file and line."""


@dataclass(frozen=True, repr=False)
class Report(reporting.Report):
    """``applied`` has an entry for each distinct region, and ``regions`` the regions themselves."""

    regions: tuple[Region, ...]
    callables: tuple[Calls, ...]

    def __repr__(self) -> str:
        if not self.callables:
            return super().__repr__()
        rows: list[tuple[object, ...]] = []
        for one in self.callables:
            rows.append((one.name, one.calls, one.replayed, ""))
            rows += [("", "", "", f"{r.count}: {r.detail} ({r.subject})") for r in one.reasons]
        table = reporting.format_table(("fused", "calls", "replayed", "why not"), rows)
        return f"{super().__repr__()}\n\n{table}"


def report(clear: bool = False) -> Report:
    """What was fused and replayed in this process, and why the rest was left to PyTorch.

    With ``clear``, the next report starts from here.
    """
    ledger, callables = LEDGER.report(), []
    for one in list(_tallies.values()):
        reasons = [reporting.Entry(*key, count) for key, count in list(one.reasons.items())]
        if one.calls:
            callables.append(Calls(one.name, one.calls, one.replayed, tuple(reasons)))
    made = Report(
        ledger.applied, ledger.declined, ledger.dropped, tuple(_regions.values()), tuple(callables)
    )
    if clear:
        _clear()
    return made


def record(regions: Iterable[Region], declined: Iterable[tuple[str, str]] = ()) -> None:
    for region, count in Counter(regions).items():
        ops = Counter(op.split(".")[1] for op in region.ops)
        summary = ", ".join(op if times == 1 else f"{op} x{times}" for op, times in ops.items())
        LEDGER.applied(region.name, f"{region.device}: {summary}", count)
        _regions.pop(region.name, None)
        _regions[region.name] = region
        if len(_regions) > reporting.MAX_ENTRIES:
            _regions.pop(next(iter(_regions)), None)
    for (op, reason), count in Counter(declined).items():
        LEDGER.declined(op, reason, count)


def is_recorded(region: Region) -> bool:
    return region.name in _regions


def _clear() -> None:
    for one in list(_tallies.values()):
        one.calls, one.replayed, one.reasons = 0, 0, {}
    LEDGER.clear()
    _regions.clear()
