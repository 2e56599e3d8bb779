"""The packages in one process."""

import contextlib
import copy
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dvm_graph_fusion
import inductor_freezing_patterns
import inductor_random_fusion
import npu_inductor_hooks
import torch_meta_patches

COMPILER_PACKAGES = (dvm_graph_fusion, inductor_freezing_patterns, inductor_random_fusion)
PACKAGES = (*COMPILER_PACKAGES, torch_meta_patches, npu_inductor_hooks)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@contextlib.contextmanager
def enabled(*packages):
    with contextlib.ExitStack() as stack:
        for package in packages:
            stack.enter_context(package.enable())
        yield


def network():
    torch.manual_seed(0)
    nn = torch.nn
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten()),
        *(nn.Linear(128, 16), nn.Dropout(0.3), nn.LayerNorm(16), nn.GELU()),
    )


def regions_with(op):
    """How many regions with this op have been compiled so far."""
    return sum(entry.count for entry in dvm_graph_fusion.report().applied if op in entry.detail)


def test_any_order_of_switching_restores_the_compiler():
    from torch._inductor import compile_fx

    original = compile_fx.compile_fx
    for order in itertools.permutations(PACKAGES, 3):
        for package in order:
            package.enable()
        for package in sorted(order, key=lambda package: package.__name__):
            assert package.is_enabled()
            package.disable()
            assert not package.is_enabled()
        assert compile_fx.compile_fx is original


@pytest.mark.slow
def test_training_gives_eagers_dropout_with_everything_on():
    x, results, before = torch.randn(4, 3, 6, 6), [], regions_with("erf")
    for compiles in (True, False):
        model = network()
        with enabled(*PACKAGES * compiles):
            output = (torch.compile(model) if compiles else model)(x)
            output.square().mean().backward()
        results.append((output, [p.grad for p in model.parameters()], torch.get_rng_state()))
    torch.testing.assert_close(*results)
    assert regions_with("erf") > before
    # On the CPU, eager's stream comes from ATen's own kernel, which stock would have replaced.
    assert "native_dropout" in str(inductor_random_fusion.report())


@pytest.mark.slow
def test_a_frozen_graph_gets_regions():
    model, x, before = network().eval(), torch.randn(4, 3, 6, 6), regions_with("erf")
    with torch.no_grad():
        expected = copy.deepcopy(model)(x)
        with enabled(*PACKAGES):
            torch.testing.assert_close(torch.compile(model)(x), expected)
    assert regions_with("erf") > before
    assert inductor_freezing_patterns.report().applied


def test_a_meta_model_shows_its_regions():
    before = regions_with("meta: ")
    with enabled(torch_meta_patches), torch.device("meta"):
        output = torch.compile(network(), backend="dvm")(torch.empty(4, 3, 6, 6))
    assert (output.shape, output.is_meta) == ((4, 16), True)
    assert regions_with("meta: ") > before


@pytest.mark.slow
@pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)
def test_the_readme_example_runs(package, tmp_path):
    readme = (
        Path(__file__).parents[1] / "packages" / package.__name__.replace("_", "-") / "README.md"
    )
    example = re.search(r"```python\n(.*?)```", readme.read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)
