"""The builds of the CUDA machine, and NVRTC, which makes them.

The build hook loads this file without torch. cuda-bindings may be missing, so it is imported late.
"""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..._compiler import header

SOURCES = Path(__file__).parents[1] / "native"
MAIN_SOURCE = "cuda_machine.cu"
HEADERS = (
    "bytecode.h",
    "dtypes.h",
    "float8.h",
    "functions.h",
    "cuda_steps.h",
    "cuda_math.cuh",
    "cuda_memory.cuh",
    "cuda_handlers.cuh",
)

# How many elements a thread holds. Many share each dispatch; few make small kernels parallel.
MANY_ELEMENTS, FEW_ELEMENTS = 16, 4


class Build(NamedTuple):
    elements: int
    definitions: str = ""
    """What turns an interpreter into the stack machine, or into a single kernel."""

    def sources(self) -> dict[str, str]:
        return {**_files(), header.FILE_NAME: header.header_text() + self.definitions}

    def options(self, architecture: int) -> list[str]:
        return [
            f"--gpu-architecture=sm_{architecture}",
            f"-DE={self.elements}",
            "--std=c++17",
            "--device-as-default-execution-space",  # for generic lambdas
            "--jump-table-density=0",  # dispatch with one jump, not a tree of comparisons
            "--fmad=false",  # each step rounds, as in eager
            "--diag-suppress=177,550",  # an op of one operand leaves the others unused
        ]

    def digest(self, architecture: int) -> str:
        identity = repr((self.options(architecture), self.sources()))
        return hashlib.sha256(identity.encode()).hexdigest()[:32]


INTERPRETERS = (Build(MANY_ELEMENTS), Build(FEW_ELEMENTS))
STACK_MACHINE = Build(FEW_ELEMENTS, "#define DVM_STACK\n")


def architecture_for(capability: tuple[int, int], choices: Iterable[int]) -> int | None:
    """The newest that a GPU can run: it has the same major number, and no later minor one."""
    major, minor = capability
    return max((n for n in choices if n // 10 == major and n % 10 <= minor), default=None)


def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return nvrtc.nvrtcVersion()[1:]


def nvrtc_architectures() -> list[int]:
    from cuda.bindings import nvrtc

    return checked(nvrtc.nvrtcGetSupportedArchs())


def compile_build(build: Build, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    sources = build.sources()
    names = [name.encode() for name in sources]
    texts = [text.encode() for text in sources.values()]
    options = [option.encode() for option in build.options(architecture)]
    program = checked(
        nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, texts[1:], names[1:])
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot build the CUDA machine:\n{log.decode()}")
        image = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, image))
        return image
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def checked(result: tuple[Any, ...]) -> Any:
    """cuda-bindings returns a status, then the value."""
    if result[0]:
        raise RuntimeError(f"CUDA error: {result[0].name}")
    return result[-1]


@functools.cache
def _files() -> dict[str, str]:
    return {name: (SOURCES / name).read_text() for name in (MAIN_SOURCE, *HEADERS)}
