"""Fused PyTorch kernels with no compile wait, on bytecode machines.

Use ``torch.compile(backend="dvm")``, ``enable()`` inside Inductor, or the ``fuse`` decorator.
"""

from ._report import report
from ._routes.fuse.function import fuse
from ._routes.switch import DvmGraphFusionPatch, disable, enable, is_enabled

__all__ = ["DvmGraphFusionPatch", "disable", "enable", "fuse", "is_enabled", "report"]
