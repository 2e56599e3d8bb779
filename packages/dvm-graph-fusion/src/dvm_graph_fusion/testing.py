"""What the scripts of ``Region.write_script`` call."""

from ._runtime.script import check_region

__all__ = ["check_region"]
