"""What ``report()`` gives: the ledger's entries, and the memory that the constants take."""

from dataclasses import dataclass

from ._ledger import LEDGER
from ._shared import reporting
from ._weights.store import STORE


@dataclass(frozen=True, repr=False)
class Report(reporting.Report):
    bytes_held: int
    """The memory that all frozen graphs' constants take now, beyond the models' own tensors."""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\nconstants held: {self.bytes_held:,} bytes"


def report() -> Report:
    """The rewrites that fired in this process, and those that were declined, with the reason."""
    return Report(**vars(LEDGER.report()), bytes_held=STORE.bytes_held())
