"""Installs a package as a user would, beside torch alone, and uses it outside the checkout."""

import re
import subprocess
import tempfile
from pathlib import Path

import nox

from distributions import Package, built
from environments import layer, torch_alone
from jobs import Job, captured

SOURCES = ("wheel", "sdist", "git")


def install_job(package: Package, source: str) -> Job:
    """From ``"git"`` it installs the last commit, not the working tree."""
    environment = layer(f"installs/{package.short_name}-{source}", torch_alone(), fresh=True)
    git_url = f"git+{Path.cwd().as_uri()}#subdirectory={package.folder}"
    requirement = git_url if source == "git" else built(package, source)
    readme = (package.folder / "README.md").read_text()
    (example, *_) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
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
