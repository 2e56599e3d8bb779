"""The packages under test: those named in ``EXPECTED_PACKAGES``, or else all five."""

import contextlib
import importlib
import os

import pytest
from torch_state import changes_by_importing

NAMES = (
    "dvm-graph-fusion",
    "inductor-random-fusion",
    "inductor-freezing-patterns",
    "torch-meta-patches",
    "npu-inductor-hooks",
)
EXPECTED = os.environ.get("EXPECTED_PACKAGES", ",".join(NAMES)).split(",")


def module_name(name):
    return name.replace("-", "_")


CHANGED_BY_IMPORTING = changes_by_importing(list(map(module_name, EXPECTED)))
MODULES = {name: importlib.import_module(module_name(name)) for name in EXPECTED}
PACKAGES = tuple(MODULES.values())
dvm, random_fusion, freezing, meta, npu_hooks = map(MODULES.get, NAMES)
BACKENDS = ("inductor", "dvm") if dvm else ("inductor",)


def needs(*packages):
    return pytest.mark.skipif(not all(packages), reason="for another combination of packages")


@contextlib.contextmanager
def enabled(packages=PACKAGES, options=None):
    """``options`` holds each package's options, by module."""
    with contextlib.ExitStack() as stack:
        for package in packages:
            stack.enter_context(package.enable(**(options or {}).get(package, {})))
        yield


@contextlib.contextmanager
def reports(package, *texts, outcome="applied"):
    """The block must add each text to the package's report, if the package is installed."""

    def count(text):
        entries = getattr(package.report(), outcome)
        return sum(entry.count for entry in entries if text in f"{entry.subject} {entry.detail}")

    before = {text: count(text) for text in texts} if package else {}
    yield
    for text, earlier in before.items():
        assert count(text) > earlier, f"no new {text!r} in\n{package.report()}"


@contextlib.contextmanager
def replays():
    """The block must replay a call of something that was given to ``dvm.fuse``."""
    dvm.report(clear=True)
    yield
    assert any(each.replayed for each in dvm.report().callables), dvm.report()
