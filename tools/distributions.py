"""The five distributions, and their built files."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nox

from environments import HOME, Environment, run, standalone


@dataclass(frozen=True)
class Package:
    short_name: str
    name: str

    @property
    def folder(self) -> Path:
        return Path("packages", self.name)

    @property
    def tag(self) -> str:
        """The git tag of a release of the version in the checkout."""
        project = nox.project.load_toml(self.folder / "pyproject.toml")["project"]
        return f"{self.name}-v{project['version']}"


DVM = Package("dvm", "dvm-graph-fusion")
RANDOM = Package("random", "inductor-random-fusion")
FREEZING = Package("freezing", "inductor-freezing-patterns")
HOOKS = Package("npu", "npu-inductor-hooks")
PACKAGES = (DVM, RANDOM, FREEZING, Package("meta", "torch-meta-patches"), HOOKS)


@cache
def build_tools() -> Environment:
    """What the packages require to be built."""
    projects = [nox.project.load_toml(package.folder / "pyproject.toml") for package in PACKAGES]
    required = {line for project in projects for line in project["build-system"]["requires"]}
    return standalone("build").install("--no-compile", *sorted(required))


@cache
def built(package: Package, kind: str) -> Path:
    """The package's ``"wheel"`` or ``"sdist"``, built once in each run of nox."""
    output = HOME / "built" / package.short_name / kind
    shutil.rmtree(output, ignore_errors=True)
    hatchling = (build_tools().python, "-m", "hatchling")
    run(*hatchling, "build", "--target", kind, "--directory", output, cwd=package.folder)
    (file,) = output.iterdir()
    return file
