import pytest
import torch

from dvm_graph_fusion import _report
from dvm_graph_fusion._compiler.launch_order import waves
from dvm_graph_fusion._compiler.plan import Planner
from dvm_graph_fusion._runtime.region import region_for
from dvm_graph_fusion._targets import TARGETS, target_for
from dvm_graph_fusion._targets.cuda import loaded
from dvm_graph_fusion._targets.cuda.builds import STACK_MACHINE
from dvm_graph_fusion._targets.extension import CPU_MACHINES, native


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="run every OpInfo sample")
    parser.addoption("--store-disassembly", action="store_true", help="write it anew")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    _report.report(clear=True)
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


@pytest.fixture
def decoding(monkeypatch):
    """The CPU takes the products, attention and writes that a GPU does."""
    for name in ("sums_vector_products", "attends_by_sums", "aborts_on_faults"):
        monkeypatch.setattr(TARGETS["cpu"], name, True)


@pytest.fixture
def stacking(device):
    """How many calls it takes until small kernels are stacked.

    The CPU stands in for a GPU by running the kernels that could share a launch backwards.
    """
    with pytest.MonkeyPatch.context() as patch:
        if device == "cuda":
            assert target_for(torch.device("cuda", 0)).machines.specialize(*STACK_MACHINE, True)
            patch.setattr(loaded, "MAX_SPECIALIZED", 0)
            yield 8
            return

        def backwards(planner, args, plan=Planner.plan):
            made = plan(planner, args)
            return made._replace(launches=[x for wave in waves(made) for x in wave[::-1]])

        patch.setattr(TARGETS["cpu"], "stacked_points", TARGETS["cuda"].stacked_points)
        patch.setattr(Planner, "plan", backwards)
        yield 1
