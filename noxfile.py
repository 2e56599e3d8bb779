"""The workspace's sessions. ``./dev`` runs them after installing nox."""

import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent / "tools"))

from arm import test_on_arm
from distributions import DVM, FREEZING, HOOKS, PACKAGES, RANDOM, Package, built
from environments import (
    HOME,
    THIS_PYTHON,
    Environment,
    at_once,
    dependency_group,
    layer,
    requirements_of,
    torch_alone,
)
from installs import SOURCES, install_job, no_compiler_job
from jobs import Job, pytest_job, run_jobs, suite_jobs
from last_release import last_release_jobs
from release import build_release

nox.options.default_venv_backend = "none"

INTEGRATION = Path("tests-integration")
SHORT = [f"--ignore={INTEGRATION}/test_{name}.py" for name in ("caches", "distributed", "shape")]
# Inductor takes longer to vectorise a small network's kernels than to do all else with it.
SCALAR_KERNELS = {"TORCHINDUCTOR_VEC_ISA_OK": "0"}
UNIT_SUITES = (*(package.folder for package in PACKAGES), Path("packages/_shared"))
SUITES = (*UNIT_SUITES, INTEGRATION)
COMBINATIONS = {
    "+".join(package.short_name for package in packages): packages
    for size in range(len(PACKAGES), 0, -1)
    for packages in itertools.combinations(PACKAGES, size)
}
PYTHON_FOR_TORCH = {
    "2.11": "3.11",
    "2.12": "3.12",
    "2.13": "3.13",
    "2.14": "3.12",
    "2.15": "3.13",
    "2.16": "3.11",
}
TORCH_FOR_TORCH_NPU = {"2.13.0": "2.13", "2.14.0": "2.14.0"}  # It does not take torch 2.14.1.


def test_tools_and_torch() -> list[Environment]:
    return at_once(partial(dependency_group, "test"), torch_alone)


@cache
def everyday() -> Environment:
    """All the packages, editable; and NVRTC, which cuda-bindings would not find in a parent."""
    environment = layer("everyday", *test_tools_and_torch())
    editable = [f"--editable=./{package.folder}" for package in PACKAGES]
    return environment.install(*editable, *requirements_of("nvrtc"))


def with_wheels(name: str, packages: Sequence[Package], *parents: Environment) -> Environment:
    wheels = [built(package, "wheel") for package in packages]
    return layer(name, *parents, fresh=True).unpack(*wheels)


def python(session: nox.Session, environment: Environment, *arguments: str | Path) -> None:
    session.run(environment.python, *arguments, env=environment.variables)


@nox.session
def demo(session: nox.Session) -> None:
    """Have a pretrained model write text, eagerly and with dvm.fuse."""
    environment = layer("demo", torch_alone()).install(f"./{DVM.folder}[demo]")
    python(session, environment, DVM.folder / "examples" / "demo.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, import-linter on the packages, and mypy on each package's source."""
    linters = dependency_group("lint")
    environment = layer("lint", linters, *test_tools_and_torch())
    python(session, environment, "-m", "ruff", "check", ".")
    python(session, environment, "-m", "ruff", "format", "--check", ".")
    lint_imports = linters.folder / "bin" / "lint-imports"
    sources = os.pathsep.join(str(package.folder / "src") for package in PACKAGES)
    session.run(lint_imports, "--no-cache", env={"PYTHONPATH": sources})
    for package in PACKAGES:
        python(session, environment, "-m", "mypy", package.folder / "src")


@nox.session
def tests(session: nox.Session) -> None:
    """Every package's tests, or the suites named after ``--``."""
    run_jobs(session, suite_jobs(everyday(), session.posargs or UNIT_SUITES))


@nox.session
def quick(session: nox.Session) -> None:
    """The tests that need no download and little compiling."""
    suites = session.posargs or SUITES
    run_jobs(session, suite_jobs(everyday(), suites, "-m", "not slow and not pretrained"))


def combination_job(name: str, *options: str, **variables: str) -> Job:
    packages = COMBINATIONS[name]
    return pytest_job(
        with_wheels(f"combinations/{name}", packages, *test_tools_and_torch()),
        INTEGRATION,
        *options,
        EXPECTED_PACKAGES=",".join(package.name for package in packages),
        # The suite keeps its graphs apart by a tag, so the combinations can share C++ kernels.
        TORCHINDUCTOR_CACHE_DIR=str(HOME / "combinations" / "kernels"),
        **variables,
    )


@nox.session
@nox.parametrize("name", list(COMBINATIONS), ids=list(COMBINATIONS))
def combination(session: nox.Session, name: str) -> None:
    """The integration suite, with just these wheels installed."""
    run_jobs(session, {name: combination_job(name, *session.posargs)})


@nox.session
def matrix(session: nox.Session) -> None:
    """Every combination, several at a time."""
    run_jobs(session, {name: combination_job(name, *session.posargs) for name in COMBINATIONS})


def short_matrix_jobs() -> dict[str, Job]:
    rewriting_cpu_graphs = {DVM, RANDOM, FREEZING}
    in_full = [
        name
        for name, packages in COMBINATIONS.items()
        if len(packages) in (1, len(PACKAGES)) or rewriting_cpu_graphs.issuperset(packages)
    ]
    everything, *others = in_full
    jobs = {everything: combination_job(everything)}
    for name in others:
        jobs[name] = combination_job(name, **SCALAR_KERNELS)
    for name in COMBINATIONS:
        if name not in in_full:
            jobs[name] = combination_job(name, *SHORT, **SCALAR_KERNELS)
    return jobs


@nox.session
def short_matrix(session: nox.Session) -> None:
    """Every combination, with the cache and distributed tests in just ten of them."""
    run_jobs(session, short_matrix_jobs())


def with_version(torch: str, python: str) -> Environment:
    parents = at_once(
        partial(dependency_group, "test", python), partial(torch_alone, torch, python)
    )
    return with_wheels(f"versions/{torch}", PACKAGES, *parents)


@nox.session
@nox.parametrize("torch", list(PYTHON_FOR_TORCH), ids=list(PYTHON_FOR_TORCH))
def version(session: nox.Session, torch: str) -> None:
    """The suites, less the downloads, on wheels with this torch and one of the Pythons."""
    environment = with_version(torch, PYTHON_FOR_TORCH[torch])
    run_jobs(session, suite_jobs(environment, session.posargs or SUITES, "-m", "not pretrained"))


def oldest_and_newest_jobs() -> dict[str, Job]:
    oldest, *_, newest = PYTHON_FOR_TORCH
    at_once(*(partial(torch_alone, torch, THIS_PYTHON) for torch in (oldest, newest)))
    names = ("corners", "programs")
    fuse_files = [DVM.folder / "tests" / "fuse" / f"test_fuse_{name}.py" for name in names]
    jobs = {}
    for torch in (oldest, newest):
        environment = with_version(torch, THIS_PYTHON)
        jobs[f"torch {torch}"] = pytest_job(environment, INTEGRATION, *SHORT)
        jobs[f"fuse on torch {torch}"] = pytest_job(environment, *fuse_files)
    return jobs


@nox.session
def oldest_and_newest(session: nox.Session) -> None:
    """A slice of the integration suite, and of fuse's tests, on two torch versions."""
    run_jobs(session, oldest_and_newest_jobs())


@nox.session
@nox.parametrize("source", SOURCES, ids=SOURCES)
def installs(session: nox.Session, source: str) -> None:
    """Install each package alone from this source, and run its README's example."""
    run_jobs(session, {package.name: install_job(package, source) for package in PACKAGES})


@nox.session
def no_compiler(session: nox.Session) -> None:
    """The demo, on dvm-graph-fusion's wheel (or the one after ``--``), with nothing on PATH."""
    (wheel,) = session.posargs or [built(DVM, "wheel")]
    run_jobs(session, {"the demo": no_compiler_job(Path(wheel))})


@nox.session
def last_release(session: nox.Session) -> None:
    """The last release's README examples and integration tests, on today's wheels."""
    environment = with_wheels("last-release", PACKAGES, *test_tools_and_torch())
    run_jobs(session, last_release_jobs(environment))


@nox.session
def arm(session: nox.Session) -> None:
    """dvm-graph-fusion's aarch64 wheel under qemu. Needs micromamba and qemu-user."""
    test_on_arm(session)


@nox.session
def release(session: nox.Session) -> None:
    """Put the sdist and wheels for the tag given after ``--`` in dist/."""
    build_release(session)


def torch_npu_jobs(version: str = "2.13.0") -> dict[str, Job]:
    parents = dependency_group("test"), torch_alone(TORCH_FOR_TORCH_NPU[version])
    environment = with_wheels(f"torch-npu/{version}", (DVM, HOOKS), *parents)
    requirements = HOOKS.folder / "tests" / "requirements-torch-npu.txt"
    environment.install(f"torch_npu=={version}", "-r", requirements)
    suites = (DVM.folder / "tests" / "ascend", HOOKS.folder)
    variables = {"REQUIRE_TORCH_NPU": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    jobs = suite_jobs(environment, suites, "-k", "torch_npu", **variables)
    return {f"{name} with torch_npu": job for name, job in jobs.items()}


@nox.session
@nox.parametrize("version", list(TORCH_FOR_TORCH_NPU), ids=list(TORCH_FOR_TORCH_NPU))
def torch_npu(session: nox.Session, version: str) -> None:
    """The Ascend tests against the real torch_npu, over stand-in CANN libraries."""
    run_jobs(session, torch_npu_jobs(version))


@nox.session
def checks(session: nox.Session) -> None:
    """tests, torch_npu, oldest_and_newest, short_matrix and installs(wheel), in one queue."""
    # The long jobs come first, so that no core waits for another at the end.
    jobs = {
        **suite_jobs(everyday(), UNIT_SUITES),
        **torch_npu_jobs(),
        **oldest_and_newest_jobs(),
        **short_matrix_jobs(),
        **{f"installing {package.name}": install_job(package, "wheel") for package in PACKAGES},
    }
    run_jobs(session, jobs)


@nox.session
def opinfo(session: nox.Session) -> None:
    """dvm-graph-fusion on every OpInfo sample, and on more random graphs and programs."""
    names = ("opinfo", "rules", "random_graphs", "changing_calls", "cpu_builds")
    files = [DVM.folder / "tests" / f"test_{name}.py" for name in names]
    files.append(DVM.folder / "tests" / "fuse" / "test_fuse_programs.py")
    run_jobs(session, suite_jobs(everyday(), files, "--all-samples"))


@nox.session
def disassembly(session: nox.Session) -> None:
    """Write dvm-graph-fusion's stored disassembly anew, after a change to its compiler."""
    file = DVM.folder / "tests" / "test_disassembly.py"
    run_jobs(session, suite_jobs(everyday(), [file], "--store-disassembly"))


@nox.session
def sanitizers(session: nox.Session) -> None:
    """dvm-graph-fusion's CPU machines and guards under AddressSanitizer and UBSan."""
    copy = Path(session.create_tmp(), "dvm").resolve()
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(DVM.folder, copy)
    flags = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    python(session, everyday(), copy / "hatch_build.py", *flags)
    # libstdc++ must be there when AddressSanitizer looks for the function that throws.
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    session.env.update(
        PYTHONPATH=str(copy / "src"),
        LD_PRELOAD=" ".join(libraries),
        PYTHONMALLOC="malloc",  # so that a guard's read of a freed object is seen
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
    )
    names = (
        "op_table",
        "kernels",
        "numerics",
        "runtime",
        "verifier",
        "indexing",
        "dtypes",
        "lists",
        "cpu_builds",
    )
    files = [DVM.folder / "tests" / f"test_{name}.py" for name in names]
    files += [DVM.folder / "tests/fuse" / f"test_fuse_{name}.py" for name in ("guards", "shortcut")]
    python(session, everyday(), "-m", "pytest", "-q", "--capture=sys", "-m", "not slow", *files)


@nox.session
def benchmark(session: nox.Session) -> None:
    """dvm-graph-fusion beside eager and PyTorch's compilers."""
    python(session, everyday(), DVM.folder / "benchmarks" / "run.py", *session.posargs)
