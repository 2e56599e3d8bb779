"""What was fused and what was declined. Any layer writes to it, and ``report()`` reads it."""

from ._shared.reporting import Ledger

LEDGER = Ledger()
