"""A function from ``aot_compile`` has one graph, so it refuses the calls that need another."""

import pytest
import torch
from support import ROUTES, assert_same, fused_ops

import dvm_graph_fusion as dvm

pytestmark = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture
def saved_and_loaded(route, tmp_path):
    if route == "backend" and torch.__version__ < "2.12":
        pytest.skip("before torch 2.12, aot_compile takes only PyTorch's own backends")

    def reloaded(function, *example):
        backend = "dvm" if route == "backend" else "inductor"
        run = torch.compile(function, fullgraph=True, backend=backend).aot_compile((example, {}))
        assert fused_ops()
        for _ in range(2):  # What was loaded can be saved again.
            run.save_compiled_function(str(tmp_path / "saved"))
            with open(tmp_path / "saved", "rb") as file:
                run = torch.compiler.load_compiled_function(file)
        return run

    if route != "backend":
        dvm.enable()
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield reloaded
    dvm.disable()


def write_then_read(a, b):
    a.add_(1)
    return b * 2


def test_inputs_that_come_to_share_memory(saved_and_loaded):
    run = saved_and_loaded(write_then_read, torch.ones(4), torch.ones(4))
    ours, eager = torch.arange(8.0), torch.arange(8.0)
    assert_same((run(ours[:4], ours[4:]), ours), (write_then_read(eager[:4], eager[4:]), eager))
    with pytest.raises(RuntimeError, match="writes to inputs that share memory"):
        run(ours[:4], ours[1:5])
    assert_same(ours, eager)


def reciprocal(x, scale):
    return 1 / (x * scale)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_zero_that_changes_its_sign(zero, saved_and_loaded):
    x = torch.tensor([1.0, -2.0])
    run = saved_and_loaded(reciprocal, x, zero)
    assert_same(run(x, zero), reciprocal(x, zero))
    with pytest.raises(RuntimeError, match=r"L\['scale'\]"):
        run(x, -zero)
