"""The same allocator conditions for every contender on the CPU.

Stock glibc gives large blocks back to the system, so a large result pays a fault for each page. dvm
asks for huge pages there and its peers do not, which would hide how fast the kernels are.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from unittest import mock

PR_SET_THP_DISABLE, PR_GET_THP_DISABLE = 41, 42

# With these, malloc keeps every freed block for the next result, as tcmalloc and jemalloc do.
RECYCLING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


def _prctl(option: int, value: int = 0) -> int:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    result = ctypes.CDLL(None, use_errno=True).prctl(option, *arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), "prctl cannot switch transparent huge pages")
    return result


@contextlib.contextmanager
def huge_pages(allowed: bool) -> Iterator[None]:
    """For this process, and for those that it starts meanwhile."""
    was_disabled = bool(_prctl(PR_GET_THP_DISABLE))
    _prctl(PR_SET_THP_DISABLE, not allowed)
    try:
        yield
    finally:
        _prctl(PR_SET_THP_DISABLE, was_disabled)


@contextlib.contextmanager
def conditions(stock: bool) -> Iterator[None]:
    """For the workers that start meanwhile: glibc's defaults, or recycled small pages for all."""
    if stock and not RECYCLING.items() <= os.environ.items():
        yield  # A GPU's sandbox may lack this prctl.
        return
    with mock.patch.dict(os.environ, RECYCLING), huge_pages(stock):
        if stock:
            for name in RECYCLING:
                del os.environ[name]
        yield
