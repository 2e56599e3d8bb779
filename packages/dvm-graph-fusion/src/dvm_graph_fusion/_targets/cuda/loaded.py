"""The builds of the CUDA machine that one device has loaded, or is waiting for."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from typing import Any

import torch

from ..._lazy import cached_property
from ..._ledger import LEDGER
from ..background import Background
from . import images
from .builds import INTERPRETERS, Build, checked
from .tiling import CudaTiler

# Modules are never unloaded, as a captured CUDA graph may hold one.
MAX_SPECIALIZED = 1024

_background = functools.cache(Background)


class _Skipped(threading.local):
    builds: list[Future[Any]] | None = None


_skipped = _Skipped()


class Driver:
    """Loads binaries on one device."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        torch.cuda.init()
        properties: Any = torch.cuda.get_device_properties(device)
        self.processors: int = properties.multi_processor_count
        self.shared_bytes: int = properties.shared_memory_per_block_optin
        # CUDA graphs can hold such launches since CUDA 12.3.
        is_recent = checked(driver.cuDriverGetVersion()) >= 12030
        self.starts_kernels_early: bool = is_recent and properties.major >= 9
        self.context = int(
            checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))
        )

    def load(self, image: bytes) -> int:
        """The handle of its kernel."""
        from cuda.bindings import driver

        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuCtxPushCurrent(driver.CUcontext(self.context)))
        try:
            module = checked(driver.cuModuleLoadData(image))
            function = checked(driver.cuModuleGetFunction(module, b"dvm_machine"))
            checked(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        finally:
            driver.cuCtxPopCurrent()
        return int(function)


class CudaMachines:
    def __init__(
        self, device: torch.device, capability: tuple[int, int], architecture: int
    ) -> None:
        self.device, self.capability, self.architecture = device, capability, architecture
        self.builds: dict[Build, Future[bytes] | int] = {}
        """A handle, once it is loaded; or 0, if it cannot be."""
        for build in INTERPRETERS:
            if images.shipped_image(build, capability) is None:
                self._start(build)

    @cached_property
    def driver(self) -> Driver:
        return Driver(self.device)

    @cached_property
    def tiler(self) -> CudaTiler:
        return CudaTiler(self.driver.processors, self.driver.shared_bytes)

    def interpreter(self, elements: int) -> int:
        build = Build(elements)
        if not (handle := self._handle(build, waits=True)):
            # No thread could build it; or NVRTC failed, and this call raises its error.
            image = images.built_image(build, self.architecture)
            handle = self.builds[build] = self.driver.load(image)
        return handle

    def specialize(self, elements: int, definitions: str, waits: bool) -> int:
        """A hot kernel's own build, or the stack machine; or 0, while it is not ready."""
        build = Build(elements, definitions)
        if build not in self.builds and len(self.builds) >= MAX_SPECIALIZED:
            return 0
        pending = _skipped.builds
        handle = self._handle(build, waits and pending is None)
        if pending is not None and isinstance(state := self.builds[build], Future):
            pending.append(state)
        return handle

    @contextlib.contextmanager
    def without_waiting(self) -> Iterator[list[Future[Any]]]:
        _skipped.builds = []
        try:
            yield _skipped.builds
        finally:
            _skipped.builds = None

    def _handle(self, build: Build, waits: bool) -> int:
        if build not in self.builds and not self._load_shipped(build):
            self._start(build)
        state = self.builds[build]
        if isinstance(state, int):
            return state
        if not (waits or state.done()):
            return 0
        try:
            handle = self.driver.load(state.result())
        except CancelledError:
            handle = 0
        except RuntimeError as error:
            LEDGER.declined("specialized kernel", str(error))
            handle = 0
        self.builds[build] = handle
        return handle

    def _load_shipped(self, build: Build) -> bool:
        if build in images.SHIPPED_BUILDS and (
            image := images.shipped_image(build, self.capability)
        ):
            # An embedded GPU, or an old driver, may refuse it.
            with contextlib.suppress(RuntimeError):
                self.builds[build] = self.driver.load(image)
        return build in self.builds

    def _start(self, build: Build) -> None:
        job = functools.partial(images.built_image, build, self.architecture)
        self.builds[build] = _background().submit(job)
