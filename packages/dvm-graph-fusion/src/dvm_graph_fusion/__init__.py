"""Fused PyTorch kernels with no compile wait, on bytecode machines.

Use ``fuse(model)``, ``torch.compile(backend="dvm")``, or ``enable()`` inside Inductor.
"""

from ._report import report
from ._routes.fuse.entry import fuse, unfuse
from ._switch import DvmGraphFusionPatch, disable, enable, is_enabled

__all__ = ["DvmGraphFusionPatch", "disable", "enable", "fuse", "is_enabled", "report", "unfuse"]
