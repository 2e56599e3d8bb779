"""The five distributions, and their built files."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nox

from environments import HOME, dependency_group, run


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
def built(package: Package, kind: str) -> Path:
    """The package's ``"wheel"`` or ``"sdist"``, built once in each run of nox."""
    output = HOME / "built" / package.short_name / kind
    shutil.rmtree(output, ignore_errors=True)
    hatchling = (dependency_group("test").python, "-m", "hatchling")
    run(*hatchling, "build", "--target", kind, "--directory", output, cwd=package.folder)
    (file,) = output.iterdir()
    return file
