"""The record behind ``report()``."""

from ._shared.reporting import Ledger, Report

LEDGER = Ledger()


def report() -> Report:
    """The random ops that were fused, and those left to ATen with the reason."""
    return LEDGER.report()
