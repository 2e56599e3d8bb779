"""Tests dvm-graph-fusion's aarch64 wheel under qemu, against torch's own aarch64 wheel."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import nox

from distributions import DVM
from environments import HOME, UV, run
from jobs import FAST_START
from toolchains import ARM, GLIBC, X86, manylinux_wheel, require

FOLDER = HOME / "arm"
REQUIREMENTS = ("torch==2.11.*", "llvmlite", "numpy", "pytest", "hypothesis")
OLD_PROCESSOR = "cortex-a72"  # it has nothing beyond the first version of the architecture
NEW_PROCESSOR = "neoverse-n1"
NEON = {
    "multiply-add": r"fmla\s+v\d+\.4s",
    "conversion from float16": r"fcvtl\s+v\d+\.4s, v\d+\.4h",
    "conversion to float16": r"fcvtn\s+v\d+\.4h, v\d+\.4s",
}
TESTS = ("test_op_table.py", "test_kernels.py", "test_cpu_builds.py")
# Eager's float16 GELU raises on a processor without float16 arithmetic.
ON_NEW_ONLY = "test_kernels.py::test_backward_is_as_accurate_as_eager[layer_norm-torch.float16-cpu]"


def test_on_arm(session: nox.Session) -> None:
    require(session, "qemu-aarch64", "on Debian or Ubuntu, apt-get install qemu-user")
    package = FOLDER / "package"
    shutil.rmtree(package, ignore_errors=True)
    with zipfile.ZipFile(manylinux_wheel(session, DVM, ARM)) as wheel:
        wheel.extractall(package)
    (extension,) = package.rglob("*.so")
    check_neon(session, extension)
    path = f"{package}:{installed_requirements()}:{FAST_START['PYTHONPATH']}"

    def pytest(processor: str, *arguments: str | Path) -> None:
        python = ("qemu-aarch64", "-cpu", processor, "-L", ARM.sysroot, ARM.python)
        plugins = ("-p", "no:cacheprovider", "-p", "quick_collections")
        options = ("--quiet", *plugins, "-m", "not gpu", "-k", "not avx", *arguments)
        session.run(*python, "-m", "pytest", *options, env={**FAST_START, "PYTHONPATH": path})

    # The files share a process, as each would spend a minute on imports.
    *files, on_new_only = [DVM.folder / "tests" / name for name in (*TESTS, ON_NEW_ONLY)]
    pytest(OLD_PROCESSOR, *files, "--deselect", on_new_only, *session.posargs)
    pytest(NEW_PROCESSOR, on_new_only)


def check_neon(session: nox.Session, extension: Path) -> None:
    code = subprocess.check_output([ARM.program("objdump"), "-d", extension], text=True)
    for name, pattern in NEON.items():
        if not re.search(pattern, code):
            session.error(f"the Arm build has no vector {name}")


def installed_requirements() -> Path:
    folder = FOLDER / "requirements"
    platform = f"aarch64-manylinux_{GLIBC.replace('.', '_')}"
    # Bytecode is the same on every processor, and an emulated Python takes minutes to write it.
    python = ("--python", X86.python, "--compile-bytecode")
    options = ("--python-platform", platform, "--only-binary", ":all:", "--target", folder)
    run(*UV, "pip", "install", *python, *options, *REQUIREMENTS)
    return folder
