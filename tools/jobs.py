"""Runs several processes at once, each with one thread."""

import os
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

from environments import Environment

Job = Callable[[], subprocess.CompletedProcess[str]]

FAST_START = {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).resolve().with_name("startup")),
    # Most packages are installed without their bytecode, so the first import must keep it.
    "PYTHONDONTWRITEBYTECODE": "",
    # Saves every process a trial build for each instruction set that the processor lists.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def captured(
    environment: Environment, *command: str | Path, cwd: str | None = None, **variables: str
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, **environment.variables, **FAST_START, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def pytest_job(environment: Environment, *arguments: str | Path, **variables: str) -> Job:
    plugins = ("-p", "no:cacheprovider", "-p", "quick_collections")
    pytest = (environment.python, "-m", "pytest", "--quiet", *plugins)
    return lambda: captured(environment, *pytest, *arguments, **variables)


def suite_jobs(
    environment: Environment, suites: Iterable[str | Path], *options: str, **variables: str
) -> dict[str, Job]:
    """A process for each suite, as their helper modules share names."""
    return {str(suite): pytest_job(environment, *options, suite, **variables) for suite in suites}


def run_jobs(session: nox.Session, jobs: Mapping[str, Job]) -> None:
    def passes(name: str) -> bool:
        start = time.monotonic()
        finished = jobs[name]()
        print(f"\n{name} ({time.monotonic() - start:.0f} s)\n{finished.stdout}", flush=True)
        return finished.returncode == 0

    session.log(f"Running {len(jobs)} jobs; each prints when it is done.")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(passes, jobs))
    failed = [name for name, passed in zip(jobs, outcomes, strict=True) if not passed]
    if failed:
        session.error(f"tests failed in {', '.join(failed)}")
