"""What a build may rely on, and what it is given when it runs. ``machine.h`` has both in C++."""

import ctypes
import platform
from ctypes import c_longlong

from ...._compiler.bytecode import MAX_OPERANDS, KernelRecord

ANY_STRIDE = 5
IS_ARM = platform.machine() == "aarch64"

# Those of the machine with this width, as in hatch_build.py.
_AVX2 = "+avx2,+fma,+f16c"
_FEATURES = {4: "", 8: _AVX2, 16: f"{_AVX2},+avx512f,+avx512dq,+avx512bw,+avx512vl"}


class Form(ctypes.Structure):
    """Of the kernel it has the code, the operands' kinds and indices, and the reduced outer axes.

    A lane stride is from -1 to 4, or ``ANY_STRIDE``. Another stride is 0, or 1 for any other. The
    number of lanes is 0 unless rows are short.
    """

    _fields_ = (
        ("kernel", KernelRecord),
        ("machine", c_longlong),  # its address
        ("width", c_longlong),
        ("run", c_longlong),
        ("chains", c_longlong),
        ("has_odd_vectors", c_longlong),  # too few for all the chains of a sum, or for a pair
        ("has_tail", c_longlong),  # of less than a vector
        ("has_short_rounds", c_longlong),  # of one run
        ("has_short_rows", c_longlong),  # many of them, each whole in its tile
        ("has_long_sums", c_longlong),
        ("prefetches", c_longlong),
        ("outgrows_caches", c_longlong),
        ("transposed", c_longlong),  # a bit for each such load, whose lane stride is its slots'
    )

    @property
    def features(self) -> str:
        return _FEATURES[self.width]

    @property
    def converts_halves(self) -> bool:
        return IS_ARM or "+f16c" in self.features

    @property
    def is_plain_sse(self) -> bool:
        """It cannot round or fuse. LLVM would call the C library, and abort if that is hidden."""
        return not self.features and not IS_ARM


class Block(ctypes.Structure):
    _fields_ = (
        ("rows", c_longlong),
        ("rows_left", c_longlong),  # in their axis
        ("lanes", c_longlong),
        ("first_round", c_longlong),
        ("end_round", c_longlong),
        ("slots", c_longlong),
        ("slot_bytes", c_longlong),
        ("starts", c_longlong * MAX_OPERANDS),
    )
