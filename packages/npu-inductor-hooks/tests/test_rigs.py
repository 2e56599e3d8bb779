"""Runs each NPU rig's tests in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import npu_rigs
import pytest
import torch

HERE = Path(__file__).parent

pytestmark = pytest.mark.slow


def test_inductor_on_a_cpu_backed_npu():
    npu_rigs.run_tests(npu_rigs.environment(), HERE / "on_cpu_npu.py")


@pytest.mark.parametrize("hooks_first", ["0", "1"])
def test_beside_the_real_torch_npu(hooks_first):
    env = npu_rigs.torch_npu_environment(HOOKS_FIRST=hooks_first)
    npu_rigs.run_tests(env, HERE / "on_torch_npu.py")


def doctor(env):
    command = [sys.executable, "-m", "npu_inductor_hooks", "doctor", "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    findings = json.loads(done.stdout)
    assert done.returncode == bool(findings["faults"])
    if torch.version.cuda:  # The rig makes torch_npu load beside it, which a user cannot.
        assert "is a CUDA or ROCm build" in findings["faults"].pop(0)["problem"]
        assert "stock triton and triton-ascend" in findings["faults"].pop()["problem"]
    return findings


def test_the_doctor_finds_no_fault_in_a_working_torch_npu():
    findings = doctor(npu_rigs.torch_npu_environment(TORCH_DEVICE_BACKEND_AUTOLOAD="1"))
    assert (findings["faults"], findings["devices"]) == ([], 1)
    assert {hook["state"] for hook in findings["hooks"]} == {"ready"}
    owners = {hook["name"]: hook["owner"] for hook in findings["hooks"]}
    assert "torch_npu" in owners["has_triton"]
    assert owners["get_first_incompatible_cudagraph_node"] == "torch"


def test_the_doctor_where_the_real_torch_npu_breaks_import_torch():
    env = npu_rigs.torch_npu_environment(TORCH_DEVICE_BACKEND_AUTOLOAD="1") | {
        "LD_LIBRARY_PATH": ""
    }
    assert subprocess.run(
        [sys.executable, "-c", "import torch"], env=env, capture_output=True
    ).returncode
    findings = doctor(env)
    assert len(findings["missing_libraries"]) == 6
    assert "import torch fails too" in findings["faults"][1]["problem"]
    assert {hook["state"] for hook in findings["hooks"]} == {"ready", "idle"}
