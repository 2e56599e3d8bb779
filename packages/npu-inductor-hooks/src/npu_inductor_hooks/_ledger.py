"""The record behind ``report()``."""

from ._shared.reporting import Ledger, Report

LEDGER = Ledger()


def report() -> Report:
    """The hooks that were switched on, and the answers that they gave for the NPU."""
    return LEDGER.report()
