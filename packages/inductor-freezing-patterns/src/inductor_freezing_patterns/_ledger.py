"""The record behind ``report()``, and how a rewrite declines."""

from ._shared.reporting import Ledger

LEDGER = Ledger()


class DeclinedError(Exception):
    """A rewrite does not apply here. The message is the reason that ``report()`` shows."""
