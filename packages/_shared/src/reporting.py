"""What ``report()`` returns, and the bounded ledger behind it."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MAX_ENTRIES = 1000
MAX_TEXT = 300


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@dataclass(frozen=True)
class Entry:
    """Something that was done or declined ``count`` times; ``detail`` says how, or why not."""

    subject: str
    detail: str
    count: int


@dataclass(frozen=True, repr=False)
class Report:
    applied: tuple[Entry, ...]
    declined: tuple[Entry, ...]
    dropped: int
    """Entries that were forgotten, oldest first, to bound the size."""

    def __repr__(self) -> str:
        rows = [
            (outcome, entry.subject, entry.count, entry.detail)
            for outcome, entries in (("applied", self.applied), ("declined", self.declined))
            for entry in entries
        ]
        table = format_table(("outcome", "what", "count", "detail"), rows)
        return f"{table}\n({self.dropped} older entries dropped)" if self.dropped else table


class Ledger:
    """Counts what a package did, from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: dict[tuple[bool, str, str], int] = {}
        self._dropped = 0

    def applied(self, subject: str, detail: str = "", count: int = 1) -> None:
        self._add(True, subject, detail, count)

    def declined(self, subject: str, reason: str, count: int = 1) -> None:
        self._add(False, subject, reason, count)

    def clear(self) -> None:
        with self._lock:
            self._counts.clear()
            self._dropped = 0

    def report(self) -> Report:
        entries: dict[bool, list[Entry]] = {True: [], False: []}
        with self._lock:
            for (applied, subject, detail), count in self._counts.items():
                entries[applied].append(Entry(subject, detail, count))
            return Report(tuple(entries[True]), tuple(entries[False]), self._dropped)

    def _add(self, applied: bool, subject: str, detail: str, count: int) -> None:
        key = (applied, subject[:MAX_TEXT], detail[:MAX_TEXT])
        with self._lock:
            self._counts[key] = self._counts.get(key, 0) + count
            if len(self._counts) > MAX_ENTRIES:
                del self._counts[next(iter(self._counts))]
                self._dropped += 1
