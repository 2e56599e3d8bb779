import json
import sys
from pathlib import Path

import pytest
import torch

import torch_meta_patches
from torch_meta_patches._compat import AttentionRules
from torch_meta_patches._device import attention

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "benchmarks"))  # The cases that were recorded on a GPU.


@pytest.fixture(autouse=True)
def _nothing_is_left_on():
    yield
    left_on = torch_meta_patches.is_enabled()
    torch_meta_patches.disable()
    torch.compiler.reset()
    assert not left_on


@pytest.fixture
def patched():
    with torch_meta_patches.enable():
        yield


@pytest.fixture
def strict():
    with torch_meta_patches.enable(strict=True):
        yield


@pytest.fixture
def attention_as_recorded(monkeypatch):
    """The recordings are of torch 2.11, and later versions fuse more calls."""
    monkeypatch.setattr(attention, "attention_rules", lambda: AttentionRules(False, False, False))


@pytest.fixture(scope="session")
def recording():
    return json.loads((HERE / "data" / "h200.json").read_text())
