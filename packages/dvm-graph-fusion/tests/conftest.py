import pytest
import torch

from dvm_graph_fusion import _report
from dvm_graph_fusion._runtime.machine import CPU_MACHINES, native
from dvm_graph_fusion._runtime.region import region_for


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="run every OpInfo sample")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    _report.clear()
    region_for.cache_clear()


@pytest.fixture(params=[*CPU_MACHINES, pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    """The device, with each build of the CPU machine selected in turn."""
    if request.param == "cuda":
        yield "cuda"
        return
    if not native().select_machine(request.param):
        pytest.skip(f"this processor has no {request.param}")
    yield "cpu"
    any(native().select_machine(name) for name in CPU_MACHINES)
