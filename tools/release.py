"""Makes the files of one package's release."""

import re
import shutil
import zipfile
from pathlib import Path

import nox

from distributions import DVM, PACKAGES, built
from environments import dependency_group
from toolchains import ARM, GLIBC, X86, manylinux_wheel


def build_release(session: nox.Session) -> None:
    tags = {package.tag: package for package in PACKAGES}
    if len(session.posargs) != 1 or session.posargs[0] not in tags:
        session.error(f"give one tag that matches a package's version: {', '.join(tags)}")
    package, output = tags[session.posargs[0]], Path("dist", session.posargs[0])
    shutil.rmtree(output, ignore_errors=True)
    if package is DVM:
        wheels = [manylinux_wheel(session, package, toolchain) for toolchain in (X86, ARM)]
        for wheel in wheels:
            check_compiled(session, wheel)
    else:
        wheels = [built(package, "wheel")]
    output.mkdir(parents=True)
    for file in (built(package, "sdist"), *wheels):
        shutil.copy(file, output)
    twine = (dependency_group("release").python, "-m", "twine")
    session.run(*twine, "check", "--strict", *output.iterdir())


def check_compiled(session: nox.Session, wheel: Path) -> None:
    oldest = min(map(int, re.findall(r"manylinux_2_(\d+)", wheel.name)))
    if oldest > int(GLIBC.removeprefix("2.")):
        session.error(f"{wheel.name} needs a newer glibc than torch's {GLIBC}")
    # Without NVRTC the build only warns.
    with zipfile.ZipFile(wheel) as files:
        if not any(name.endswith(".cubin") for name in files.namelist()):
            session.error(f"{wheel.name} has no CUDA interpreters")
