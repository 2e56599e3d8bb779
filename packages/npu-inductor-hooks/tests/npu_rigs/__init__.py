"""Ways to test NPU code with no NPU. They are shared with dvm-graph-fusion's tests.

Each rig claims torch's one spare device for good, so its tests run in a pytest of their own.
They are in files named ``on_<rig>*.py``, which an ordinary run does not collect.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import cann


def require_torch_npu():
    if importlib.util.find_spec("torch_npu") is None:
        if os.environ.get("REQUIRE_TORCH_NPU") == "1":
            pytest.fail("torch_npu is missing; ./dev torch_npu installs it")
        pytest.skip("needs torch_npu")


def environment(**settings):
    path = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "0",  # Scalar C++ kernels compile much sooner.
        **settings,
    }


def torch_npu_environment(**settings):
    require_torch_npu()
    libraries = cann.build(is_950="950" in settings.get("STAND_IN_SOC", ""))
    env = environment(LD_LIBRARY_PATH=libraries, **settings)
    env.pop("TORCHINDUCTOR_CACHE_DIR", None)  # Each child must really compile.
    env.pop("CI", None)  # It turns on a check for PyTorch's developers, which torch_npu fails.
    return env


def run_tests(env, *arguments):
    """Passes if a child pytest runs at least one test, and none fails."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--show-capture=stdout",
        "--tb=short",
        *map(str, arguments),
    ]
    done = subprocess.run(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout)
    assert done.returncode == 0
    assert " passed" in done.stdout
