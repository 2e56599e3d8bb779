import pytest
import torch
from torch._inductor import config

import inductor_freezing_patterns as ifp
from inductor_freezing_patterns._ledger import LEDGER
from inductor_freezing_patterns._passes.user_patterns import PASSES


@pytest.fixture(autouse=True)
def _clean_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    LEDGER.clear()
    yield
    ifp.disable()
    PASSES.clear()


@pytest.fixture(autouse=True)
def _scalar_kernels():
    """They compile much sooner, and the rewrites are the same."""
    with config.patch({"cpp.simdlen": 1}):
        yield


@pytest.fixture
def vector_kernels(_scalar_kernels):
    with config.patch({"cpp.simdlen": None}):
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Makes the device the default for new tensors."""
    if request.param == "cpu":
        yield "cpu"
        return
    with torch.device("cuda"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cuda"
