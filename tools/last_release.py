"""Runs programs that were written against the last release, as git has them."""

import shutil
from functools import partial

from distributions import DVM, PACKAGES
from environments import HOME, Environment, run
from installs import examples
from jobs import Job, captured, pytest_job

COMMIT = "d88194a"
FOLDER = HOME / "last-release-files"
LEFT_OUT = (
    "test_the_public_api_is_as_pinned",  # It imports private modules. Today's test has its pins.
    f"test_the_metadata_is_complete[{DVM.name}]",  # llvmlite has become a requirement.
)


def last_release_jobs(environment: Environment) -> dict[str, Job]:
    shutil.rmtree(FOLDER, ignore_errors=True)
    archive = FOLDER.with_suffix(".tar")
    run("git", "archive", "--output", archive, COMMIT)
    run("tar", "--extract", "--file", archive, f"--one-top-level={FOLDER}")
    suite, selection = FOLDER / "tests-integration", f"not ({' or '.join(LEFT_OUT)})"
    jobs = {"integration tests": pytest_job(environment, suite, "-k", selection)}
    python = partial(captured, environment, environment.python, cwd=str(FOLDER))
    for package in PACKAGES:
        for number, example in enumerate(examples(FOLDER / package.folder / "README.md"), 1):
            jobs[f"{package.name}, example {number}"] = partial(python, "-c", example)
    return jobs
