"""The workspace's sessions. ``./dev`` runs them after installing nox."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nox

PROJECT = nox.project.load_toml("pyproject.toml")
PACKAGES = sorted(path.parent for path in Path("packages").glob("*/pyproject.toml"))
DVM = Path("packages/dvm-graph-fusion")
HOOKS = Path("packages/npu-inductor-hooks")
TORCH = "torch==2.13.0"


def use_environment(session: nox.Session, name: str, *requirements: str) -> None:
    """Sessions share environments, since each holds a copy of torch."""
    folder = Path(".nox", name).resolve()
    if not (folder / "bin" / "pip").exists():
        session.run("python3", "-m", "venv", "--clear", folder)
    # nox looks programs up on this process's own PATH.
    os.environ["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
    session.run(folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements)


def editable(*packages: Path) -> list[str]:
    return [f"--editable=./{package}" for package in packages]


_installed: set[str] = set()


def use_everyday_environment(session: nox.Session) -> None:
    groups = nox.project.dependency_groups(PROJECT, "test", "lint")
    first_use = [] if _installed else editable(*PACKAGES)
    use_environment(session, "everyday", TORCH, *groups, *first_use)
    _installed.add("everyday")


def run_suites(session: nox.Session, *options: str) -> None:
    """Each suite has a process of its own, as their helper modules share names."""
    suites = session.posargs or [*PACKAGES, Path("packages/_shared"), Path("tests-integration")]

    def passes(suite: str | Path) -> bool:
        finished = subprocess.run(
            ["pytest", "--quiet", "-p", "no:cacheprovider", *options, suite],
            env={**os.environ, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"\n{suite}\n{finished.stdout}", flush=True)
        return finished.returncode == 0

    session.log(f"Running {len(suites)} suites; each prints when it is done.")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        outcomes = list(pool.map(passes, suites))
    failed = [str(suite) for suite, passed in zip(suites, outcomes, strict=True) if not passed]
    if failed:
        session.error(f"tests failed in {', '.join(failed)}")


@nox.session(python=False)
def demo(session: nox.Session) -> None:
    """Run a pretrained model through eager, Inductor and dvm."""
    use_environment(session, "everyday", TORCH, *editable(DVM), "transformers>=5.17,<6")
    session.run("python", DVM / "examples" / "demo.py", *session.posargs)


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on each package's source."""
    use_everyday_environment(session)
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    for package in PACKAGES:
        session.run("mypy", package / "src")


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """Every test suite, or those named after ``--``."""
    use_everyday_environment(session)
    run_suites(session)


@nox.session(python=False)
def quick(session: nox.Session) -> None:
    """The tests that need no download and little compiling."""
    use_everyday_environment(session)
    run_suites(session, "-m", "not slow and not pretrained")


@nox.session(python=False)
def torch_npu(session: nox.Session) -> None:
    """The Ascend tests against the real torch_npu, over stand-in CANN libraries."""
    requirements = HOOKS / "tests" / "requirements-torch-npu.txt"
    use_environment(session, "torch-npu", f"-r{requirements}", "pytest", *editable(DVM, HOOKS))
    session.env.update(REQUIRE_TORCH_NPU="1", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    for suite in (HOOKS, DVM / "tests" / "ascend"):
        session.run("pytest", "--quiet", suite)


@nox.session(python=False)
def opinfo(session: nox.Session) -> None:
    """dvm-graph-fusion on every OpInfo sample, and on more random graphs."""
    use_everyday_environment(session)
    files = [DVM / "tests" / name for name in ("test_opinfo.py", "test_random_graphs.py")]
    session.run("pytest", "--quiet", "--all-samples", *files)


@nox.session(python=False)
def sanitizers(session: nox.Session) -> None:
    """dvm-graph-fusion's CPU machines under AddressSanitizer and UBSan."""
    use_everyday_environment(session)
    copy = Path(session.create_tmp(), "dvm").resolve()
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(DVM, copy)
    flags = ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    session.run("python", copy / "hatch_build.py", *flags)
    # libstdc++ must be there when AddressSanitizer looks for the function that throws.
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    session.env.update(
        PYTHONPATH=str(copy / "src"),
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
    )
    files = [DVM / "tests" / f"test_{name}.py" for name in ("op_table", "kernels", "runtime")]
    session.run("pytest", "--quiet", "--capture=sys", "-m", "not slow", *files)


@nox.session(python=False)
def benchmark(session: nox.Session) -> None:
    """dvm-graph-fusion beside eager, aot_eager and Inductor."""
    use_everyday_environment(session)
    session.run("python", DVM / "benchmarks" / "run.py", *session.posargs)
