"""Virtual environments in ``.nox/`` that borrow from each other, so that torch is installed once.

An environment sees the packages of its parents through a ``.pth`` file. Making one takes a moment.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nox

HOME = Path(".nox").resolve()
EVERYDAY_TORCH = "2.13"
THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
UV = (sys.executable, "-m", "uv", "--quiet")


def run(*command: str | Path, cwd: Path | None = None) -> None:
    if subprocess.run(command, cwd=cwd).returncode:
        raise nox.command.CommandFailed(f"in {' '.join(map(str, command))}")


@dataclass(frozen=True)
class Environment:
    folder: Path
    parents: tuple["Environment", ...] = ()

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return next(self.folder.glob("lib/python*/site-packages"))

    @property
    def variables(self) -> dict[str, str]:
        programs = [str(member.folder / "bin") for member in (self, *self.parents)]
        return {"PATH": os.pathsep.join([*programs, os.environ["PATH"]])}

    def install(self, *requirements: str | Path) -> "Environment":
        run(self.python, "-m", "pip", "install", "--quiet", *requirements)
        return self

    def unpack(self, *wheels: Path) -> "Environment":
        """Install these wheels alone, in a fraction of the time that pip takes to start."""
        run(*UV, "pip", "install", "--no-cache", "--no-deps", "--python", self.python, *wheels)
        return self


def standalone(name: str, python: str = THIS_PYTHON) -> Environment:
    environment = Environment(HOME / f"{name}-python-{python}")
    if (environment.folder / "bin" / "pip").exists():
        return environment
    if python == THIS_PYTHON:
        run(sys.executable, "-m", "venv", "--clear", environment.folder)
    else:
        run(*UV, "venv", "--clear", "--seed", "--python", python, environment.folder)
    return environment


@cache
def torch_alone(version: str = EVERYDAY_TORCH, python: str = THIS_PYTHON) -> Environment:
    """torch and what it requires. ``UV_TORCH_BACKEND=cpu`` asks for a CPU build."""
    environment = standalone(f"torch-{version}", python)
    is_everyday = (version, python) == (EVERYDAY_TORCH, THIS_PYTHON)
    if is_everyday and "UV_TORCH_BACKEND" not in os.environ:
        return environment.install(f"torch=={version}.0")
    run(*UV, "pip", "install", "--python", environment.python, f"torch=={version}.*")
    return environment


def requirements_of(group: str) -> tuple[str, ...]:
    """A dependency group of the workspace's pyproject.toml."""
    return nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), group)


@cache
def dependency_group(group: str, python: str = THIS_PYTHON) -> Environment:
    """The group alone, without torch."""
    environment = standalone(group, python).install("--no-compile", *requirements_of(group))
    if group == "test":
        environment.install("--no-compile", "--no-deps", *requirements_of("test-over-torch"))
    return environment


def at_once(*installers: Callable[[], Environment]) -> list[Environment]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda install: install(), installers))


def layer(name: str, *parents: Environment, fresh: bool = False) -> Environment:
    environment = Environment(HOME / name, parents)
    if fresh:
        shutil.rmtree(environment.folder, ignore_errors=True)
    run(parents[0].python, "-m", "venv", "--without-pip", environment.folder)
    borrowed = "".join(f"{parent.site_packages}\n" for parent in parents)
    (environment.site_packages / "parents.pth").write_text(borrowed)
    return environment
