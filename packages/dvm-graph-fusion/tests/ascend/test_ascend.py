"""Runs each NPU rig's tests in a process of its own."""

import sys
from pathlib import Path

import npu_rigs
import pytest
import strict_dvm
import torch

from dvm_graph_fusion._npu_check import command

HERE = Path(__file__).parent


@pytest.mark.slow
def test_values_on_a_cpu_backed_npu():
    files = sorted(HERE.glob("on_cpu_npu*.py"))
    npu_rigs.run_tests(npu_rigs.environment(), *files)


@pytest.mark.slow
def test_real_torch_npu_as_an_ascend_910b():
    npu_rigs.run_tests(npu_rigs.torch_npu_environment(), HERE / "on_torch_npu.py")


@pytest.mark.slow
def test_real_torch_npu_as_an_ascend_950():
    env = npu_rigs.torch_npu_environment(STAND_IN_SOC="Ascend950PR_9589")
    npu_rigs.run_tests(env, HERE / "on_torch_npu.py", "-k", "every_op or outgrows")


def test_the_check_says_when_there_is_no_torch_npu(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert command.main([]) == 2
    assert "torch_npu's DVM builder cannot be imported" in capsys.readouterr().err


def test_the_check_lists_its_cases_for_an_unknown_one(capsys):
    with pytest.raises(SystemExit):
        command.main(["expp"])
    assert "unknown case 'expp'; the cases are: add, " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("actual", "error"),
    [
        ([1.0, 3.0, torch.nan, torch.inf], 0),
        ([1.5, 3.0, torch.nan, torch.inf], 0.5),
        ([1.0, 3.0, 0.0, torch.inf], torch.inf),
        ([1.0, 3.0, torch.nan, 1e30], torch.inf),
        ([1.0, 3.0], torch.inf),
    ],
)
def test_the_checks_measure_of_error(actual, error):
    expected = torch.tensor([1.0, 3.0, torch.nan, torch.inf])
    assert command.largest_error(torch.tensor(actual), expected) == error


@pytest.mark.parametrize(
    "misuse",
    [
        lambda k, load: k.add(load("float32"), load("int32")),
        lambda k, load: k.add(load("bfloat16"), load("bfloat16")),
        lambda k, load: k.exp(load("int32")),
        lambda k, load: k.mul(load("int64"), load("int64")),
        lambda k, load: k.sum(load("float16"), [0], True),
        lambda k, load: k.select(load("bool"), load("float32"), 0.0),
        lambda k, load: k.select(load("bool"), load("float32"), load("float16")),
        lambda k, load: k.matmul(load("float32"), load("float32"), False, False),
        lambda k, load: k.load([1] * 12, torch.float32),
    ],
)
def test_the_strict_interpreter_refuses_what_the_real_builder_gets_wrong(misuse):
    kernel = strict_dvm.GraphSplitKernel()
    with pytest.raises(strict_dvm.BuilderError):
        misuse(kernel, lambda dtype: kernel.load([4, 4], getattr(torch, dtype)))
