import pytest
import torch

import inductor_random_fusion as fusion
from inductor_random_fusion._ledger import LEDGER


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)
    LEDGER.clear()
    # report() counts what the pass does, and a cached graph skips the pass.
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
    fusion.disable()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["eager", "portable"])
def stream(request):
    with fusion.enable(stream=request.param):
        yield request.param
