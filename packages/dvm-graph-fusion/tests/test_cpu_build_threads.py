"""When the CPU's builds are made, and that they are safe beside failures, forks and exit."""

import subprocess
import sys
import textwrap
import threading
from importlib.util import find_spec

import pytest
import torch
from support import Fused, reasons

from dvm_graph_fusion._targets.cpu import builds, llvm
from dvm_graph_fusion._targets.extension import native

needs_llvmlite = pytest.mark.skipif(not find_spec("llvmlite"), reason="needs llvmlite")


@pytest.fixture
def cpu_builds(monkeypatch):
    """With every kernel cold."""
    made = builds.cpu_builds()
    made.wait()
    monkeypatch.setattr(made, "builds", {})
    native().forget_cpu_builds()
    yield made
    made.wait()


def function(x):
    return (x * 3).softmax(-1)


def runs_a_build(run, *args):
    before = native().count_built_launches()
    run(*args)
    return native().count_built_launches() > before


@needs_llvmlite
@pytest.mark.parametrize(("shape", "calls"), [((2048, 1024), 8), ((2, 3), 4096)])
def test_a_kernel_is_built_after_enough_work(cpu_builds, shape, calls):
    x = torch.randn(shape)
    fused = Fused(function, x)
    for _ in range(calls - 1):
        fused(x)
    assert not cpu_builds.builds
    assert not runs_a_build(fused, x)
    cpu_builds.wait()
    assert runs_a_build(fused, x)


@needs_llvmlite
def test_shapes_share_a_build_unless_told_not_to_specialize(cpu_builds):
    x = torch.randn(8, 301)
    fused, plain = (Fused(function, x, dynamic=True, specialize=on) for on in (True, False))
    with cpu_builds.at_once():
        plain(x)
        assert not cpu_builds.builds
        fused(x)
    for other in (torch.randn(5, 199), torch.randn(70, 203), torch.randn(2, 250)):
        assert runs_a_build(fused, other) and not runs_a_build(plain, other)
        assert torch.equal(fused(other), plain(other))


@needs_llvmlite
def test_no_call_waits_for_a_build(cpu_builds, monkeypatch):
    release, compile = threading.Event(), llvm.Llvm.compile
    monkeypatch.setattr(llvm.Llvm, "compile", lambda *args: release.wait(60) and compile(*args))
    x = torch.randn(8, 300)
    fused = Fused(function, x)
    with cpu_builds.at_once():
        assert not any(runs_a_build(fused, x) for _ in range(20))
        release.set()
    assert runs_a_build(fused, x) and len(cpu_builds.builds) == 1


@needs_llvmlite
def test_a_failed_build_is_reported_once(cpu_builds, monkeypatch):
    source_for = builds.source_for
    monkeypatch.setattr(builds, "source_for", lambda *a: source_for(*a)._replace(text="nonsense"))
    x = torch.randn(8, 300)
    fused = Fused(function, x)
    with pytest.warns(UserWarning, match="failed to build") as notices:
        for _ in range(3):
            with cpu_builds.at_once():
                assert not runs_a_build(fused, x)
    assert len(notices) == 1 and "nonsense" in reasons()[builds.SUBJECT]
    torch.testing.assert_close(fused(x), function(x))


@needs_llvmlite
def test_builds_are_bounded(cpu_builds, monkeypatch):
    monkeypatch.setattr(builds, "MAX_BUILDS", 1)
    x = torch.randn(8, 300)
    first, second = Fused(function, x), Fused(lambda x: x.exp(), x)
    with cpu_builds.at_once():
        first(x), second(x)
    assert runs_a_build(first, x) and not runs_a_build(second, x)
    assert "at most 1" in reasons()[builds.SUBJECT]


@needs_llvmlite
def test_flushed_subnormals_give_the_interpreters_bits(cpu_builds):
    x = torch.randn(300) * 1e-39
    fused, plain = (Fused(lambda x: (x.relu(), x * 2), x, specialize=on) for on in (True, False))
    with cpu_builds.at_once():
        fused(x)
    kept = fused(x)
    try:
        assert torch.set_flush_denormal(True)
        actual, expected = fused(x), plain(x)
    finally:
        torch.set_flush_denormal(False)
    assert kept[1].any() and not actual[1].any()
    for ours, interpreted in zip(actual, expected, strict=True):
        assert torch.equal(ours.view(torch.int32), interpreted.view(torch.int32))


PRELUDE = """
import os, sys, threading, warnings
import torch
import dvm_graph_fusion as dvm
from dvm_graph_fusion._targets.cpu import builds, llvm
from dvm_graph_fusion._targets.extension import native

torch.set_num_threads(1)
x, cpu_builds = torch.randn(8, 300), builds.cpu_builds()
functions = [lambda x: (x * 3).softmax(-1), lambda x: (x + 1).exp(), lambda x: (x * x).sum(0)]
fused = [dvm.fuse(function) for function in functions]

def run_all():
    before = native().count_built_launches()
    for ours, eager in zip(fused, functions):
        torch.testing.assert_close(ours(x), eager(x))
    return native().count_built_launches() - before

def hold_the_first_build():
    started, release, compile = threading.Event(), threading.Event(), llvm.Llvm.compile
    def held(*args):
        with sys.modules["llvmlite.binding"].ffi.lib._lock:
            started.set()
            release.wait()
            return compile(*args)
    llvm.Llvm.compile = held
    native().set_hot_work(0)
    run_all()
    started.wait()
    return release

for _ in range(3):
    run_all()
assert "llvmlite" not in sys.modules
"""


def output_of(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split(), finished.stderr


def test_without_llvmlite_there_is_one_notice():
    printed, notices = output_of("""
        sys.modules["llvmlite"] = None
        warnings.simplefilter("always")
        for _ in range(2):
            with cpu_builds.at_once():
                print(run_all())
        print(sum("llvmlite" in entry.detail for entry in dvm.report().declined))
    """)
    assert printed == ["0", "0", "1"] and notices.count("pip install 'llvmlite") == 1


@needs_llvmlite
def test_workers_forked_during_a_build_finish_the_rest():
    printed, _ = output_of("""
        release = hold_the_first_build()
        os.register_at_fork(before=release.set)

        class Work(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, _):
                with cpu_builds.at_once():
                    run_all()
                return run_all()

        loader = torch.utils.data.DataLoader(
            Work(), num_workers=2, multiprocessing_context="fork", timeout=60
        )
        print(*map(int, loader))
        cpu_builds.wait()
        print(run_all())
    """)
    assert printed == ["3", "3", "3"]


@needs_llvmlite
def test_exit_during_a_build_drops_the_rest_and_keeps_the_code():
    printed, errors = output_of("""
        release = hold_the_first_build()
        first, *_, last = cpu_builds.builds.values()
        last.add_done_callback(lambda _: (print(last.cancelled()), release.set()))
        first.add_done_callback(lambda _: print(run_all() > 0))
    """)
    assert printed == ["True", "True"] and "Traceback" not in errors
