"""Finds what is wrong with an Ascend installation, without importing torch in this process."""

import base64
import hashlib
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from ._hooks.base import HOOKS
from ._probe import MARK
from ._shared.patching import SUPPORTED_TORCH

PROBE_SECONDS = 300
DISTRIBUTIONS = ("torch", "torch_npu", "triton-ascend", "triton")

Answers = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Fault:
    problem: str
    remedy: str


@dataclass(frozen=True)
class HookState:
    name: str
    state: str
    """``ready``, ``idle`` (nothing to wrap), ``broken`` or ``unknown`` (torch did not import)."""
    owner: str
    """Whose function is in place before the hook goes on."""


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]
    devices: int | None
    missing_libraries: list[str]
    hooks: list[HookState]
    faults: list[Fault]


def diagnose() -> Diagnosis:
    versions = {name: _version(name) for name in DISTRIBUTIONS}
    has_torch_npu = versions["torch_npu"] is not None
    missing = _ask("list_missing_libraries()").get("missing_libraries", {}).get("value", [])
    with_npu = _ask("run(True)") if has_torch_npu else {}
    # If torch_npu took the process down, stock torch can still say something about the hooks.
    answers = with_npu if HOOKS[-1].name in with_npu else _ask("run(False)")
    faults = [
        *_version_faults(versions, answers),
        *_runtime_faults(missing, with_npu, answers),
        *_triton_faults(versions),
        *_hook_faults(answers),
    ]
    hooks = [_hook_state(hook.name, answers) for hook in HOOKS]
    return Diagnosis(versions, with_npu.get("devices", {}).get("value"), missing, hooks, faults)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _ask(call: str) -> Answers:
    settings = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    # -P keeps a folder named torch in the working directory from being imported.
    command = [sys.executable, "-P", "-c", f"from {__package__} import _probe; _probe.{call}"]
    try:
        output = subprocess.run(
            command, env=os.environ | settings, capture_output=True, timeout=PROBE_SECONDS
        ).stdout
    except subprocess.TimeoutExpired as timeout:
        output = timeout.stdout or b""
    lines = output.decode(errors="replace").splitlines()
    return dict(json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))


def _version_faults(versions: dict[str, str | None], answers: Answers) -> Iterator[Fault]:
    torch, torch_npu = versions["torch"], versions["torch_npu"]
    oldest, newest = map(_release, SUPPORTED_TORCH.split(" to "))
    if torch is None:
        yield Fault("torch is not installed", f"Install a CPU build of torch {SUPPORTED_TORCH}.")
        return
    if not oldest <= _release(torch) <= newest:
        yield Fault(f"torch {torch} is not supported", f"Install torch {SUPPORTED_TORCH}.")
    if torch_npu is None:
        wanted = ".".join(map(str, _release(torch)))
        yield Fault("torch_npu is not installed", f"pip install 'torch_npu=={wanted}.*'")
    elif _release(torch_npu) != _release(torch):
        wanted = ".".join(map(str, _release(torch_npu)))
        problem = f"torch_npu {torch_npu} does not fit torch {torch}"
        yield Fault(problem, f"Install torch {wanted}, or the torch_npu of your torch's release.")
    if answers.get("torch", {}).get("value", {}).get("is_gpu_build"):
        problem = f"torch {torch} is a CUDA or ROCm build, beside which torch_npu cannot load"
        yield Fault(problem, "Install the CPU build of the same release of torch.")


def _runtime_faults(missing: list[str], with_npu: Answers, answers: Answers) -> Iterator[Fault]:
    if missing:
        remedy = "Install CANN, then source its set_env.sh, which sets LD_LIBRARY_PATH."
        yield Fault(f"CANN libraries do not load: {', '.join(missing)}", remedy)
    if error := answers.get("torch", {"error": "the probe did not start"}).get("error"):
        yield Fault(f"import torch fails even without torch_npu ({error})", "Reinstall torch.")
    elif error := with_npu.get("devices", {}).get("error"):
        remedy = (
            "Mend the faults above. Until then, export TORCH_DEVICE_BACKEND_AUTOLOAD=0 to use "
            "torch without the NPU."
        )
        yield Fault(f"torch_npu does not load, so import torch fails too ({error})", remedy)
    elif with_npu.get("devices", {}).get("value") == 0:
        remedy = "Check the driver with npu-smi info, and check ASCEND_RT_VISIBLE_DEVICES."
        yield Fault("torch_npu finds no NPU", remedy)
    elif error := with_npu.get("inductor", {}).get("error"):
        remedy = "Install the triton-ascend that your torch_npu's release notes name."
        yield Fault(f"torch_npu's Inductor support does not load ({error})", remedy)


def _triton_faults(versions: dict[str, str | None]) -> Iterator[Fault]:
    reinstall = "pip uninstall triton triton-ascend, then pip install triton-ascend."
    if versions["triton-ascend"] is None:
        if versions["triton"] is None:
            yield Fault("triton-ascend is not installed", "pip install triton-ascend pybind11")
        else:
            yield Fault(f"triton {versions['triton']} has no Ascend backend", reinstall)
    elif not _triton_is_ascends():
        yield Fault("import triton does not give triton-ascend: another shadows it", reinstall)
    elif versions["triton"] is not None:
        yield Fault("stock triton and triton-ascend are mixed in one folder", reinstall)
    if versions["triton-ascend"] is not None and importlib.util.find_spec("pybind11") is None:
        yield Fault("triton-ascend needs pybind11 but does not declare it", "pip install pybind11")


def _triton_is_ascends() -> bool:
    """Both distributions install a package named triton, and the later overwrites the earlier."""
    spec = importlib.util.find_spec("triton")
    files = metadata.files("triton-ascend") or ()
    recorded = next((file.hash for file in files if str(file) == "triton/__init__.py"), None)
    if spec is None or spec.origin is None:
        return False
    if recorded is None:  # An editable install lists no files.
        return Path(spec.origin).with_name("backends").joinpath("ascend").exists()
    digest = hashlib.new(recorded.mode, Path(spec.origin).read_bytes()).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=") == recorded.value


def _hook_faults(answers: Answers) -> Iterator[Fault]:
    for hook in HOOKS:
        if error := answers.get(hook.name, {}).get("error"):
            remedy = f"Use an unmodified release of torch {SUPPORTED_TORCH}."
            yield Fault(f"the hook {hook.name} cannot be applied ({error})", remedy)


def _hook_state(name: str, answers: Answers) -> HookState:
    if name not in answers:
        return HookState(name, "unknown", "unknown")
    if (owner := answers[name].get("value")) is None:
        return HookState(name, "broken", "unknown")
    return HookState(name, "idle" if owner == "nobody" else "ready", owner)
