"""Builds a compiled package's manylinux wheels on x86-64 Linux, with compilers from conda-forge."""

import shlex
import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nox

from distributions import Package, build_tools
from environments import HOME, dependency_group, run

GLIBC = "2.28"  # that of torch's wheels
PYTHON = "3.11"  # the oldest that the wheels are for
FLAGS = (
    # The C++ library of such a Linux is older than the compiler's. torch must not see our copy.
    *("-static-libstdc++", "-Wl,--exclude-libs,ALL"),
    # conda-forge's own would have the extension look for libraries in the compiler's folder.
    "-specs=builtin.specs",
)


def require(session: nox.Session, program: str, advice: str) -> None:
    if not shutil.which(program):
        session.error(f"this session needs {program} on PATH: {advice}")


def conda_environment(name: str, platform: str, *packages: str) -> Path:
    folder = HOME / "toolchains" / name
    # "micromamba install" would try to run the Python there, which may be another processor's.
    record, wanted = folder / "wanted.txt", "\n".join(packages)
    if not record.exists() or record.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        source = ("--override-channels", "--channel", "conda-forge", "--platform", platform)
        run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *source, *packages)
        record.write_text(wanted)
    return folder


@dataclass(frozen=True)
class Toolchain:
    processor: str
    platform: str
    """conda's name for it."""
    gcc: str

    @property
    def sysroot(self) -> Path:
        return self._compiler / f"{self.processor}-conda-linux-gnu" / "sysroot"

    def program(self, name: str) -> Path:
        return self._compiler / "bin" / f"{self.processor}-conda-linux-gnu-{name}"

    @property
    def python(self) -> Path:
        """It runs only on this processor."""
        return self._python / "bin" / f"python{PYTHON}"

    @property
    def cxx(self) -> str:
        headers = self._python / "include" / f"python{PYTHON}"
        return shlex.join([str(self.program("g++")), f"-I{headers}", *FLAGS])

    @cached_property
    def _compiler(self) -> Path:
        packages = f"gxx_impl_{self.platform}={self.gcc}", f"sysroot_{self.platform}={GLIBC}"
        return conda_environment(f"gcc-{self.processor}", "linux-64", *packages)

    @cached_property
    def _python(self) -> Path:
        packages = f"python={PYTHON}", "libstdcxx"  # torch needs the second
        return conda_environment(f"python-{self.processor}", self.platform, *packages)


X86 = Toolchain("x86_64", "linux-64", gcc="12")  # the gcc that the benchmarks were run with
ARM = Toolchain("aarch64", "linux-aarch64", gcc="14")


def manylinux_wheel(session: nox.Session, package: Package, toolchain: Toolchain) -> Path:
    require(session, "micromamba", "it installs the compilers. It is on conda-forge")
    output = HOME / "built" / package.short_name / toolchain.processor
    shutil.rmtree(output, ignore_errors=True)
    hatchling, tools = (build_tools().python, "-m", "hatchling"), dependency_group("release")
    variables = {"CXX": toolchain.cxx}
    with tempfile.TemporaryDirectory() as folder:
        with session.chdir(package.folder):
            session.run(*hatchling, "build", "-t", "wheel", "-d", folder, env=variables)
        repair = ("-m", "auditwheel", "repair", "--wheel-dir", output, *Path(folder).iterdir())
        session.run(tools.python, *repair, env=tools.variables)
    (wheel,) = output.iterdir()
    return wheel
