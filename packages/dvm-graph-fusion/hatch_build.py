"""Builds the CPU machine and the launcher into the wheel. Needs a C++17 compiler, but not torch.

Run this file to rebuild the extension inside the source tree; further arguments go to the compiler.
"""

import importlib
import os
import platform
import shlex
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
SOURCES = PACKAGE / "_runtime" / "native"
EXTENSION = "_runtime/_native.abi3.so"

FLAGS = (
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"),
    # Integers wrap and each step rounds, as in eager. Nothing reads errno or the exception flags.
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
INSTRUCTION_SETS: dict[str, tuple[str, ...]] = {"portable": ()}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ("-mavx2", "-mfma", "-mf16c")
    INSTRUCTION_SETS["avx512"] = (
        *INSTRUCTION_SETS["avx2"],
        *("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mprefer-vector-width=512"),
    )


def op_header() -> str:
    # A stand-in for the package, whose own __init__ imports torch.
    package = sys.modules["_dvm_source"] = types.ModuleType("_dvm_source")
    package.__path__ = [str(PACKAGE)]
    return importlib.import_module("_dvm_source._compiler.bytecode").op_header()


def build_extension(target: Path, extra_flags: Sequence[str] = ()) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))

    def run(*arguments: str | Path) -> None:
        try:
            subprocess.run([*compiler, *arguments, *extra_flags], check=True)
        except FileNotFoundError:
            raise RuntimeError(
                f"building dvm-graph-fusion needs a C++17 compiler, and {compiler[0]!r} was not "
                "found; install g++ or set CXX"
            ) from None

    names = ("launcher", "devices", "verify", "cuda_steps", "cuda_queue")
    units = [(name, ("-O2",)) for name in names]
    units += [
        ("cpu_machine", ("-O3", f"-DDVM_MACHINE={name}", *flags))
        for name, flags in INSTRUCTION_SETS.items()
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(folder, "ops.h").write_text(op_header())
        common = (*FLAGS, f"-I{folder}", f"-I{sysconfig.get_path('include')}", "-c")
        objects = [Path(folder, f"{number}.o") for number in range(len(units))]
        jobs = [
            pool.submit(run, *common, *flags, SOURCES / f"{name}.cpp", "-o", output)
            for (name, flags), output in zip(units, objects, strict=True)
        ]
        for job in jobs:
            job.result()
        run("-shared", *objects, "-ldl", "-o", target)


class ExtensionBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            build_extension(PACKAGE / EXTENSION)
            return
        self._folder = tempfile.TemporaryDirectory()
        built = Path(self._folder.name, "_native.abi3.so")
        build_extension(built)
        build_data["force_include"][str(built)] = f"{PACKAGE.name}/{EXTENSION}"
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-linux_{platform.machine()}"


if __name__ == "__main__":
    build_extension(PACKAGE / EXTENSION, sys.argv[1:])
