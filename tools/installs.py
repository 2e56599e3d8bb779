"""Installs a package as a user would, beside torch alone, and uses it outside the checkout."""

import re
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import nox

from distributions import DVM, Package, built
from environments import layer, torch_alone
from jobs import Job, captured

SOURCES = ("wheel", "sdist", "git")


def examples(page: Path) -> list[str]:
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def install_job(package: Package, source: str) -> Job:
    """From ``"git"`` it installs the last commit, not the working tree."""
    environment = layer(f"installs/{package.short_name}-{source}", torch_alone(), fresh=True)
    git_url = f"git+{Path.cwd().as_uri()}#subdirectory={package.folder}"
    requirement = git_url if source == "git" else built(package, source)
    (example, *_) = examples(package.folder / "README.md")
    project = nox.project.load_toml(package.folder / "pyproject.toml")["project"]
    commands = [
        (environment.python, "-m", "pip", "install", "--quiet", "--no-compile", requirement),
        (environment.python, "example.py"),
        *((script, "--help") for script in project.get("scripts", ())),
    ]

    def job() -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "example.py").write_text(example)
            for command in commands:
                finished = captured(
                    environment, *command, cwd=folder, TORCHINDUCTOR_CACHE_DIR=f"{folder}/cache"
                )
                if finished.returncode:
                    return finished
        return subprocess.CompletedProcess(commands, 0, "The example and the commands ran.\n")

    return job


def no_compiler_job(wheel: Path) -> Job:
    """Installs dvm-graph-fusion and runs its demo, with only Python's own programs on PATH."""
    environment = layer("installs/no-compiler", torch_alone(), fresh=True)
    variables = {"PATH": str(environment.python.parent), "CC": "", "CXX": ""}
    install = ("-m", "pip", "install", "--quiet", "--no-compile", f"{wheel.resolve()}[demo]")

    def job() -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryDirectory() as folder:
            run = partial(captured, environment, environment.python, cwd=folder, **variables)
            if (installed := run(*install)).returncode:
                return installed
            demo = run(shutil.copy(DVM.folder / "examples" / "demo.py", folder), "--tokens", "16")
        if not re.search(r"replayed [1-9]\d* calls, with [1-9]", demo.stdout):
            demo.returncode = 1
        return demo

    return job
