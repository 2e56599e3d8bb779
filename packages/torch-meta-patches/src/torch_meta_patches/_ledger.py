"""The record behind ``report()``."""

from ._shared.reporting import Ledger, Report

LEDGER = Ledger()


def report() -> Report:
    """What was assumed, and which attention kernels ran, since the outermost ``enable()``."""
    return LEDGER.report()
