"""The compiled extension: the launcher, the bytecode's verifier and the CPU machines."""

import functools
import importlib
from pathlib import Path
from typing import Any

import torch

from .. import _compat
from .._compiler.header import header_digest
from .._shared.patching import missing_hook

CPU_MACHINES = ("avx512", "avx2", "portable")


@functools.cache
def native() -> Any:
    """The extension, linked to this torch and set to the best CPU machine that can run."""
    try:
        _native = importlib.import_module("._native", __package__)
    except ImportError as error:
        raise ImportError(
            "dvm-graph-fusion's extension is not built; install the package with pip"
        ) from error
    if header_digest() != _native.TABLES_DIGEST:
        raise ImportError(
            "dvm-graph-fusion's tables have changed since its extension was built; install it again"
        )

    library = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    with _compat.without_tensor_modes():
        probe = torch.empty(1, device="cpu")
        types = (torch.Tensor, torch.nn.Parameter)
        try:
            address = _native.link(str(library), *types, _compat.reinterpret_tensor(), probe)
        except RuntimeError as missing:
            raise missing_hook(str(missing)) from None
        if address != probe.data_ptr():
            raise missing_hook("Tensor._cdata")
    # Following torch's own choice respects ATEN_CPU_CAPABILITY.
    capability = torch.backends.cpu.get_cpu_capability().lower()
    start = CPU_MACHINES.index(capability if capability in CPU_MACHINES else "portable")
    any(_native.select_machine(name) for name in CPU_MACHINES[start:])
    return _native
