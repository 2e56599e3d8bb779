"""Building and loading the CUDA machines. All but the last tests need NVRTC and no GPU."""

import hashlib
import os
import re
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Fused, h100_launches

from dvm_graph_fusion._ir.errors import DeclinedError
from dvm_graph_fusion._ir.ops import OPS
from dvm_graph_fusion._targets import background
from dvm_graph_fusion._targets.cuda import builds, images, loaded, target
from dvm_graph_fusion._targets.cuda.builds import INTERPRETERS, STACK_MACHINE, Build
from dvm_graph_fusion._targets.extension import native

GPU = torch.device("cuda", 0)


@pytest.fixture
def nvrtc():
    """The ``tests`` session has it, and so does a CUDA build of torch."""
    return pytest.importorskip("cuda.bindings.nvrtc")


def specialized_builds():
    """Every mode, looped and not, with each kind of handler among them."""

    def elementwise(x, labels):
        return torch.where(x > 0, x.sin(), F.gelu(x) / x.sqrt()), (x.long() // labels[:, None]) > 2

    def rows(x, labels):
        return F.cross_entropy(x.float(), labels, reduction="none"), x.std(1)

    def columns(x, labels):
        return x.amax(0).half(), (x > 0).sum(0)

    def words(x, labels):
        return (x.double().acosh() * labels[:, None]).prod(1), x.flip(1).to(torch.float8_e5m2)

    def packed(x, labels):
        return ((x.byte() >> 4).float() * x[0]).sum(1) + labels

    def resized(x, labels):
        return F.interpolate(x.float()[None], size=(224, 224), mode="bilinear")

    def both_ways(x, labels):
        return x * x.sum(1, keepdim=True), x.sum(0)

    cases = [
        (resized, (384, 375, 500)),
        (both_ways, (4000, 768)),
        (words, (9, 50)),
        (packed, (4096, 2048)),
        (elementwise, (9, 50)),
        (rows, (4000, 768)),
        (rows, (64, 50_257)),
        (columns, (900, 64)),
    ]
    for function, shape in cases:
        x = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        args = x, torch.empty(shape[0], dtype=torch.int64, device="meta")
        for launch in h100_launches(Fused(function, *args)):
            definitions = native().verify(launch.bytecode, True, [2**40] * 200)
            yield Build(launch.tiling.style.elements, definitions)


def ptx_of(nvrtc, sources, build):
    """The first source includes the others."""
    (name, *names), (main, *texts) = (map(str.encode, side) for side in (sources, sources.values()))
    program = builds.checked(nvrtc.nvrtcCreateProgram(main, name, len(names), texts, names))
    options = [option.replace("sm_", "compute_").encode() for option in build.options(90)]
    builds.checked(nvrtc.nvrtcCompileProgram(program, len(options), options))
    ptx = bytes(builds.checked(nvrtc.nvrtcGetPTXSize(program)))
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx


@pytest.mark.slow
@pytest.mark.parametrize("end", [min, max])
@pytest.mark.parametrize("kind", ["interpreters", "stack machine", "specialized"])
def test_every_kind_of_build_compiles(nvrtc, kind, end):
    architecture = end(n for n in builds.nvrtc_architectures() if n >= target.OLDEST_ARCHITECTURE)
    kinds = {"interpreters": INTERPRETERS, "stack machine": [STACK_MACHINE]}
    for build in kinds.get(kind) or specialized_builds():
        assert builds.compile_build(build, architecture).startswith(b"\x7fELF")


@pytest.mark.slow
def test_a_specialized_build_keeps_its_parameters_off_the_stack(nvrtc):
    """To pick one at run time would copy all 4 KB for each thread."""
    for build in specialized_builds():
        stacks = re.findall(rb"__local_depot\d+\[(\d+)\]", ptx_of(nvrtc, build.sources(), build))
        assert sum(map(int, stacks)) < 1024, build.definitions


@pytest.mark.parametrize("capability", [(7, 0), (7, 5), (8, 9), (9, 0), (10, 3), (12, 1)], ids=str)
def test_the_package_holds_the_interpreters(nvrtc, capability):
    for build in images.SHIPPED_BUILDS:
        assert images.shipped_image(build, capability).startswith(b"\x7fELF"), "install it again"


def test_a_shipped_build_is_not_used_where_it_could_differ(nvrtc, monkeypatch):
    assert images.shipped_image(INTERPRETERS[0], (11, 0)) is None
    assert images.shipped_image(Build(16, "#define EDITED\n"), (9, 0)) is None
    monkeypatch.setattr(builds, "nvrtc_version", lambda: (14, 0))
    assert images.shipped_image(INTERPRETERS[0], (9, 0)) is None


def test_this_nvrtcs_math_is_that_of_the_shipped_builds(nvrtc):
    """Run it with a new NVRTC before ``SAME_MATH`` takes that in."""
    expressions = [op.floats for op in OPS.values() if op.costly]
    kernels = [
        f'extern "C" __global__ void k{n}(float* x) {{ float a = x[0], b = x[1]; *x = {text}; }}'
        for n, text in enumerate(expressions)
    ]
    main = "\n".join(['#include "cuda_math.cuh"', *kernels])
    ptx = ptx_of(nvrtc, {"math": main, **INTERPRETERS[0].sources()}, INTERPRETERS[0])
    # Versions number their registers differently, so this keeps the arithmetic and its constants.
    steps = re.findall(rb"\b(?:fma|mul|add|sub|div|ex2|lg2|rcp|r?sqrt|tanh)\.[\w.]*f32", ptx)
    constants = set(re.findall(rb"\b0f[0-9A-F]{8}", ptx))
    digest = hashlib.sha256(repr((sorted(steps), sorted(constants))).encode()).hexdigest()
    assert digest[:8] == "69103f3c"


def test_a_damaged_or_unwritable_kernel_cache(nvrtc, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(
        builds, "compile_build", lambda *_: compiled.append(None) or b"machine code"
    )

    def load_twice():
        compiled.clear()
        assert [images.built_image(Build(4), 90) for _ in range(2)] == [b"machine code"] * 2
        return len(compiled)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (load_twice(), load_twice()) == (1, 0)
    (stored,) = images.cache_directory().iterdir()
    for damaged in (b"", stored.read_bytes()[:-1] + b"!"):
        stored.write_bytes(damaged)
        assert load_twice() == 1
    monkeypatch.setattr(images, "CACHE_VERSION", images.CACHE_VERSION + 1)
    assert load_twice() == 1
    # A path through a file cannot be written, even by root.
    monkeypatch.setenv("XDG_CACHE_HOME", str(stored))
    assert load_twice() == 2


@pytest.fixture
def pretend_gpu(monkeypatch):
    """Gives the reason why a GPU of some capability would be declined, or None."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(target, "CudaMachines", lambda *args: args)
    target._problem_with_nvrtc.cache_clear()

    def reason(capability=(9, 0), index=0):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        try:
            return target.CudaTarget(torch.device("cuda", index)).check_available()
        except DeclinedError as declined:
            return str(declined)

    yield reason
    target._problem_with_nvrtc.cache_clear()


def test_a_gpu_that_nvrtc_cannot_target_is_declined(nvrtc, pretend_gpu, monkeypatch):
    monkeypatch.setattr(builds, "nvrtc_architectures", lambda: [61, 75, 80, 86, 90])
    assert [pretend_gpu(capability) for capability in ((7, 5), (8, 9), (9, 0))] == [None] * 3
    for major, minor in ((6, 1), (7, 0), (12, 0)):
        reason = pretend_gpu((major, minor))
        assert f"capability {major}.{minor}; this NVRTC builds the machine for 7.5, 8.0" in reason


def test_without_cuda_bindings_one_warning_says_what_to_install(pretend_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all("cuda-bindings cannot be imported" in pretend_gpu(index=n) for n in (0, 0, 1))
    (warning,) = caught
    assert re.search(r"pip install 'cuda-bindings==1\d\.\*'", str(warning.message))


def test_rocm_is_named(pretend_gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert pretend_gpu() == "ROCm is not supported"


class StandInDriver:
    def __init__(self, device):
        self.loaded = []

    def load(self, image):
        if image == b"refused":
            raise RuntimeError("CUDA error: CUDA_ERROR_NO_BINARY_FOR_GPU")
        self.loaded.append(image)
        return len(self.loaded)


@pytest.mark.parametrize(
    ("shipped", "image"), [(b"shipped", b"shipped"), (b"refused", b"built"), (None, b"built")]
)
def test_the_interpreter_is_built_only_if_no_shipped_one_loads(shipped, image, monkeypatch):
    monkeypatch.setattr(loaded, "Driver", StandInDriver)
    monkeypatch.setattr(images, "shipped_image", lambda *_: shipped)
    monkeypatch.setattr(images, "built_image", lambda *_: b"built")
    device = loaded.CudaMachines(GPU, (9, 0), 90)
    assert [device.interpreter(4), device.interpreter(4)] == [1, 1]
    assert device.driver.loaded == [image]


def test_closing_cancels_the_builds_that_have_not_started():
    pool, release = background.Background(), threading.Event()
    started = threading.Semaphore(0)

    def job():
        started.release()
        return release.wait()

    futures = [pool.submit(job) for _ in range(background.THREADS + 5)]
    for _ in range(background.THREADS):
        started.acquire()
    futures[background.THREADS].add_done_callback(lambda _: release.set())
    pool.close()
    assert [future.cancelled() for future in futures] == [False] * background.THREADS + [True] * 5
    assert pool.submit(job).cancelled()


LATE = """
import threading, time
from dvm_graph_fusion._targets.background import Background
pool = Background()

def slow_build():
    time.sleep(0.5)
    print(".", end="")

def serve():
    threading.main_thread().join()
    late = pool.submit(lambda: "built")
    print("cancelled" if late.cancelled() else late.result(), flush=True)
    for _ in range(1000):
        pool.submit(slow_build)

threading.Thread(target=serve).start()
"""


@pytest.mark.slow
def test_builds_go_on_after_the_main_thread_and_do_not_hold_up_exit():
    finished = subprocess.run([sys.executable, "-c", LATE], capture_output=True, text=True)
    outcome, _, builds_at_exit = finished.stdout.partition("\n")
    # Some releases of Python 3.12 start no thread by then.
    assert outcome == "built" or (outcome == "cancelled" and sys.version_info[:2] == (3, 12))
    assert (finished.returncode, finished.stderr) == (0, "")
    assert len(builds_at_exit) <= background.THREADS


SERVER = """
import threading, torch, dvm_graph_fusion as dvm
from dvm_graph_fusion._targets.cuda import builds

def serve():
    threading.main_thread().join()
    for n in range(2, 30):
        run, x = dvm.fuse(lambda x: (x * 2).exp().sum(1)), torch.randn(9, 40 * n, device="cuda")
        for _ in range(10):
            torch.testing.assert_close(run(x), (x * 2).exp().sum(1))
    assert dvm.report().regions and not dvm.report().declined
    print("served")

def compile_build(build, architecture, original=builds.compile_build):
    assert "DVM_STEPS" in build.definitions, "an interpreter was built"
    return original(build, architecture)

builds.compile_build = compile_build
threading.Thread(target=serve).start()
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_a_server_with_empty_caches_builds_no_interpreter(tmp_path):
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-c", SERVER]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout) == (0, "served\n"), finished.stderr
