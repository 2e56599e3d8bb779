"""``masked_scatter`` on meta, which is right in every supported version of torch."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._compat import unobserved
from .._shared.patching import missing_hook


@functools.cache
def _check_stock() -> None:
    with unobserved(), torch.inference_mode(False), torch.enable_grad():
        source = torch.empty(6, device="meta", requires_grad=True)
        mask = torch.empty(2, 3, dtype=torch.bool, device="meta")
        result = torch.empty(3, device="meta").masked_scatter(mask, source)
    if result.shape != (2, 3) or not result.requires_grad:
        raise missing_hook("masked_scatter on meta that broadcasts and has a gradient")


@contextmanager
def patch_masked_scatter() -> Iterator[None]:
    """Check that stock ``masked_scatter`` broadcasts and has a gradient, and change nothing."""
    _check_stock()
    yield
