"""Users keep what ``write_script`` wrote, so ``stored/`` has an unedited script of each format."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import dvm_graph_fusion as dvm
from dvm_graph_fusion._ir.program import FORMAT_VERSION
from dvm_graph_fusion._runtime.region import region_for


@pytest.mark.parametrize("classes", [2, 5])
def test_a_script_makes_up_valid_class_indices(classes, tmp_path):
    dvm.fuse(F.cross_entropy)(torch.randn(8, classes), torch.randint(classes, (8,)))
    (region,) = dvm.report().regions
    region.write_script(tmp_path / "script.py")
    runpy.run_path(tmp_path / "script.py")["test_region"]()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_script_runs_and_keeps_its_meaning(version):
    script = runpy.run_path(Path(__file__).parent / "stored" / f"script_format_{version}.txt")
    script["test_region"]()

    x, weight, bias = torch.randn(9, 4), torch.randn(4, 11), torch.randn(11)
    hidden = torch.addmm(bias, x, weight)
    expected = torch.where(hidden > 0, hidden * 3, 0.25)[:, 1:].softmax(-1).bfloat16()
    (result,) = region_for(script["PROGRAM"])._run(9, 4, x, 11, weight, bias, 3)
    torch.testing.assert_close(result, expected)
