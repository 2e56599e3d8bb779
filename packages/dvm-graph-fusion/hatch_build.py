"""Builds the extension and the CUDA interpreters into the wheel. Needs a C++17 compiler, not torch.

``CXX`` names the compiler, and the wheel is for the processor that it builds for.
Run this file to rebuild just the extension in the source tree. Its arguments go to the compiler.
"""

import ctypes
import importlib
import importlib.metadata
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import types
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = Path(__file__).parent / "src" / "dvm_graph_fusion"
SOURCES = PACKAGE / "_targets" / "native"
EXTENSION = "_targets/_native.abi3.so"
SHIPPED = "_targets/cuda/shipped"

FLAGS = (
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    # Integers wrap and each step rounds, as in eager. Nothing reads errno or the exception flags.
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    "-Werror=switch",  # a switch over a table must have every row
)
AVX2 = ("-mavx2", "-mfma", "-mf16c")
AVX512 = ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512")
# Every aarch64 processor has NEON, so there the portable build uses it.
INSTRUCTION_SETS = {"x86_64": {"avx2": AVX2, "avx512": (*AVX2, *AVX512)}}


def source_module(name: str) -> Any:
    # Stand-ins for the packages whose own __init__ imports torch.
    for package, folder in (("_dvm", PACKAGE), ("_dvm._targets", PACKAGE / "_targets")):
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [str(folder)]
    return importlib.import_module(f"_dvm.{name}")


def run_compiler(*arguments: str | Path) -> str:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    try:
        return subprocess.check_output([*compiler, *arguments], text=True)
    except FileNotFoundError:
        raise RuntimeError(
            f"building dvm-graph-fusion needs a C++17 compiler, and {compiler[0]!r} was not "
            "found; install g++ or set CXX"
        ) from None


def target_processor() -> str:
    # Compilers and wheels spell POWER differently.
    return run_compiler("-dumpmachine").partition("-")[0].replace("powerpc", "ppc")


def build_extension(target: Path, extra_flags: Sequence[str] = ()) -> None:
    def run(*arguments: str | Path) -> None:
        run_compiler(*arguments, *extra_flags)

    machines = {"portable": (), **INSTRUCTION_SETS.get(target_processor(), {})}
    names = ("launcher", "devices", "verify", "cuda_steps", "cuda_queue", "guards", "signature")
    names += ("tensors", "cpu_builds", "module")
    units = [(name, ("-O2",)) for name in names]
    units += [
        ("cpu_machine", ("-O3", f"-DDVM_MACHINE={name}", *flags))
        for name, flags in machines.items()
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        header = source_module("_compiler.header")
        Path(folder, header.FILE_NAME).write_text(header.header_text())
        common = (*FLAGS, f"-I{folder}", f"-I{sysconfig.get_path('include')}", "-c")
        common += (f"-DTABLES_DIGEST={header.header_digest()}",)
        objects = [Path(folder, f"{number}.o") for number in range(len(units))]
        jobs = [
            pool.submit(run, *common, *flags, SOURCES / f"{name}.cpp", "-o", output)
            for (name, flags), output in zip(units, objects, strict=True)
        ]
        for job in jobs:
            job.result()
        run("-shared", *objects, "-ldl", "-o", target)


def build_cuda_machines(folder: Path) -> None:
    """Raises ``ImportError`` without NVRTC, as where pip was told not to isolate the build."""
    builds, images = source_module("_targets.cuda.builds"), source_module("_targets.cuda.images")
    # cuda-bindings does not look for libraries in pip's build environment.
    for file in importlib.metadata.files("nvidia-cuda-nvrtc-cu12") or ():
        if file.name.startswith(("libnvrtc.so", "libnvrtc-builtins.so")):
            ctypes.CDLL(str(file.locate()))

    def write(build: Any, architecture: int) -> None:
        image = images.built_image(build, architecture)
        (folder / images.shipped_name(build, architecture)).write_bytes(image)

    builds.nvrtc_version()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    wanted = itertools.product(images.SHIPPED_BUILDS, images.SHIPPED_ARCHITECTURES)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda pair: write(*pair), wanted))


class ExtensionBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            self._build(PACKAGE / EXTENSION, PACKAGE / SHIPPED)
            return
        self._folder = tempfile.TemporaryDirectory()
        built = {name: Path(self._folder.name, Path(name).name) for name in (EXTENSION, SHIPPED)}
        self._build(*built.values())
        for name, path in built.items():
            if path.exists():
                build_data["force_include"][str(path)] = f"{PACKAGE.name}/{name}"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-linux_{target_processor()}"

    def _build(self, extension: Path, shipped: Path) -> None:
        build_extension(extension)
        try:
            build_cuda_machines(shipped)
        except ImportError as missing:
            self.app.display_warning(
                f"{missing}. No CUDA interpreter is built, so the first call on a GPU will wait."
            )


if __name__ == "__main__":
    build_extension(PACKAGE / EXTENSION, sys.argv[1:])
