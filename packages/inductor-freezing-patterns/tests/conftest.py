import pytest
import torch

import inductor_freezing_patterns as ifp
from inductor_freezing_patterns._options import LEDGER
from inductor_freezing_patterns._passes.patterns import PASSES


@pytest.fixture(autouse=True)
def _clean_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    LEDGER.clear()
    yield
    ifp.disable()
    PASSES.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Makes the device the default for new tensors."""
    if request.param == "cpu":
        yield "cpu"
        return
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with torch.device("cuda"):
        yield "cuda"
