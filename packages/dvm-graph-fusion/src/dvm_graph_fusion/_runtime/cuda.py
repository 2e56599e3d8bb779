"""Builds the CUDA machines through NVRTC, keeps them on disk, and loads them."""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .._compiler.bytecode import op_header
from .._compiler.tiling import CUDA_ELEMENTS, CudaTiler
from .._report import LEDGER

SOURCES = Path(__file__).parent / "native"
MAIN_SOURCE = "cuda_machine.cu"
HEADERS = (
    "bytecode.h",
    "functions.h",
    "cuda_steps.h",
    "cuda_math.cuh",
    "cuda_memory.cuh",
    "cuda_handlers.cuh",
)
OLDEST_CAPABILITY = (7, 0)
CACHE_VERSION = 1
MAX_SPECIALIZED = 1024


class CudaMachines:
    """What is loaded on one device."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        torch.cuda.init()
        prefetch(device)
        properties: Any = torch.cuda.get_device_properties(device)
        self.capability = properties.major, properties.minor
        self.tiler = CudaTiler(
            properties.multi_processor_count, properties.shared_memory_per_block_optin
        )
        self.context = int(
            _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device.index))))
        )
        self.functions = {
            elements: self._load(_image_in_background(self.capability, elements).result())
            for elements in CUDA_ELEMENTS
        }
        """The interpreter's handle for each number of elements that a thread holds."""
        self.builds: dict[tuple[int, str], Future[bytes] | int] = {}
        self._builders = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4), "dvm-nvrtc")

    def specialize(self, elements: int, definitions: str, waits: bool) -> int:
        """A hot kernel's own build; or 0, while it is not ready."""
        key = elements, definitions
        if key not in self.builds and len(self.builds) < MAX_SPECIALIZED:
            self.builds[key] = self._builders.submit(self._build, *key)
        build = self.builds.get(key, 0)
        if isinstance(build, Future) and (waits or build.done()):
            try:
                build = self._load(build.result())
            except RuntimeError as error:
                LEDGER.declined("specialized kernel", str(error))
                build = 0
            self.builds[key] = build
        return build if isinstance(build, int) else 0

    def _build(self, elements: int, definitions: str) -> bytes:
        if not threading.main_thread().is_alive():
            raise RuntimeError("the process is exiting")
        return machine_image(self.capability, elements, definitions)

    def _load(self, image: bytes) -> int:
        from cuda.bindings import driver

        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuCtxPushCurrent(driver.CUcontext(self.context)))
        try:
            module = _checked(driver.cuModuleLoadData(image))
            function = _checked(driver.cuModuleGetFunction(module, b"dvm_machine"))
            _checked(driver.cuFuncSetAttribute(function, limit, self.tiler.shared_bytes))
        finally:
            driver.cuCtxPopCurrent()
        return int(function)


load = functools.cache(CudaMachines)


@functools.cache
def why_unavailable(device: torch.device) -> str | None:
    if torch.version.hip or not torch.cuda.is_available():
        return "no CUDA device is available"
    if torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        return "the CUDA machine needs compute capability 7.0"
    try:
        from cuda.bindings import nvrtc

        _checked(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC cannot be loaded through cuda-bindings: {error}"
    return None


def prefetch(device: torch.device) -> None:
    """Start building the machines, so that this overlaps with tracing."""
    if device.type == "cuda" and why_unavailable(device) is None:
        for elements in CUDA_ELEMENTS:
            _image_in_background(torch.cuda.get_device_capability(device), elements)


def cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "dvm-graph-fusion")


def machine_image(capability: tuple[int, int], elements: int, definitions: str = "") -> bytes:
    """The machine's binary: from the disk cache if it is intact there, otherwise built."""
    from cuda.bindings import nvrtc

    sources = {name: (SOURCES / name).read_text() for name in (MAIN_SOURCE, *HEADERS)}
    sources["ops.h"] = op_header() + definitions
    options = [
        f"--gpu-architecture=sm_{capability[0]}{capability[1]}",
        f"-DE={elements}",
        "--std=c++17",
        "--jump-table-density=0",  # dispatch with one jump, not a tree of comparisons
        "--fmad=false",  # each step rounds, as in eager
        "--diag-suppress=177,550",  # an op of one operand leaves the others unused
    ]
    identity = repr((CACHE_VERSION, nvrtc.nvrtcVersion()[1:], options, sources))
    path = cache_directory() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    image = _compile(sources, options)
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            written = Path(folder, path.name)
            written.write_bytes(hashlib.sha256(image).digest() + image)
            written.replace(path)
    return image


@functools.cache
def _image_in_background(capability: tuple[int, int], elements: int) -> "Future[bytes]":
    future: Future[bytes] = Future()

    def build() -> None:
        try:
            future.set_result(machine_image(capability, elements))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=build, name="dvm-nvrtc").start()
    return future


def _compile(sources: dict[str, str], options: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    names = [name.encode() for name in sources]
    texts = [text.encode() for text in sources.values()]
    program = _checked(
        nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(str.encode, options)))
        if status:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot build the CUDA machine:\n{log.decode()}")
        image = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, then the value."""
    if result[0]:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[-1]
