"""The doctor's questions that need torch. They run in a child process, which may crash.

Each answer is printed as soon as it is known, as one marked line of JSON.
"""

import ctypes
import importlib
import inspect
import json
from collections.abc import Callable
from typing import Any

from . import _compat
from ._device import npu_module
from ._hooks.base import HOOKS, Hook

MARK = "npu-inductor-hooks probe: "
CANN_LIBRARIES = (
    *("libascendcl.so", "libhccl.so", "libacl_op_compiler.so"),
    *("libge_runner.so", "libgraph.so", "libacl_tdt_channel.so"),
)


def _answer(question: str, find: Callable[[], Any]) -> bool:
    print(f"\n{MARK}{json.dumps([question, {'error': 'the process died'}])}", flush=True)
    try:
        answer = {"value": find()}
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        first_line = str(cause).strip().partition("\n")[0]
        answer = {"error": f"{type(cause).__name__}: {first_line}"}
    print(f"\n{MARK}{json.dumps([question, answer])}", flush=True)
    return "value" in answer


def _missing_libraries() -> list[str]:
    missing = []
    for library in CANN_LIBRARIES:
        try:
            ctypes.CDLL(library)
        except OSError:
            missing.append(library)
    return missing


def _torch_build() -> dict[str, Any]:
    import torch

    is_gpu_build = bool(torch.version.cuda or torch.version.hip)
    return {"version": str(torch.__version__), "is_gpu_build": is_gpu_build}


def _device_count() -> int:
    importlib.import_module("torch_npu")
    return npu_module().device_count()


def _owner(hook: Hook) -> str:
    """The package whose function the hook would wrap."""
    if hook.name == "is_gpu":
        return "torch_npu" if "npu" in _compat.gpu_types() else "torch"
    targets = list(hook.wraps())
    if not targets:
        return "nobody"
    functions = [targets[0].resolve(), *(f for _, f in _compat.holders(targets[0].name))]
    packages = {inspect.unwrap(function).__module__.partition(".")[0] for function in functions}
    return " and ".join(sorted(packages))


def _try_hook(hook: Hook) -> str:
    owner = _owner(hook)
    hook.enable().disable()
    return owner


def run(with_torch_npu: bool) -> None:
    if not _answer("torch", _torch_build):
        return
    if with_torch_npu:
        if not _answer("devices", _device_count):
            return
        _answer("inductor", lambda: _compat.load_torch_npu_inductor().__name__)
    for hook in HOOKS:
        _answer(hook.name, lambda: _try_hook(hook))  # noqa: B023


def list_missing_libraries() -> None:
    _answer("missing_libraries", _missing_libraries)
