"""What was fused and what was left out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ._ledger import LEDGER
from ._runtime.region import Region
from ._shared import reporting

_regions: dict[str, Region] = {}


@dataclass(frozen=True, repr=False)
class Report(reporting.Report):
    """``applied`` has an entry for each distinct region, and ``regions`` the regions themselves."""

    regions: tuple[Region, ...]


def report() -> Report:
    """The regions fused in this process, and why each other node was left to PyTorch."""
    ledger = LEDGER.report()
    return Report(ledger.applied, ledger.declined, ledger.dropped, tuple(_regions.values()))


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


def clear() -> None:
    LEDGER.clear()
    _regions.clear()
