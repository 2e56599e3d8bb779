import copy

import pytest
import torch
from helpers import Net, applied, assert_matches, batch_norm, declined
from torch import nn

import inductor_freezing_patterns as ifp

pytestmark = pytest.mark.slow


def model():
    """Stock freezing gets the transposed convolution wrong, and the buffer is no constant."""

    def forward(m, x):
        y = m.bn(m.conv(x)).flatten(1)
        m.calls.add_(1)
        return m.a(y) * m.b(y) * (m.calls * 2), m.a.bias * 2

    linears = {name: nn.Linear(64, 8) for name in "ab"}
    net = Net(forward, conv=nn.ConvTranspose2d(4, 4, 3), bn=batch_norm(4), **linears)
    net.register_buffer("calls", torch.zeros(8))
    return net


def test_enabling_is_enough_and_the_packages_weights_are_fixed(device, tmp_path):
    net, x = model(), torch.randn(2, 4, 2, 2)
    reference = copy.deepcopy(net)
    with ifp.enable():
        path = torch._inductor.aoti_compile_and_package(
            torch.export.export(net, (x,)), package_path=str(tmp_path / "model.pt2")
        )
    packaged = torch._inductor.aoti_load_package(path)
    net.a.weight.data.neg_()
    with torch.no_grad():
        for _ in range(2):
            results = packaged(x)
            assert_matches(tuple(results), reference(x))
            results[1].zero_()
    assert applied("fold_conv") == applied("merge_linears") == 1


@pytest.mark.parametrize(
    "settings", [{"freezing": False}, {"aot_inductor.package_constants_in_so": False}], ids=str
)
def test_a_package_that_is_not_to_be_frozen(settings, monkeypatch):
    class Reached(Exception):
        pass

    def stop(*args, **kwargs):
        raise Reached

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_forward", stop)
    exported = torch.export.export(model(), (torch.randn(2, 4, 2, 2),))
    with ifp.enable(), pytest.raises(Reached):
        torch._inductor.aoti_compile_and_package(exported, inductor_configs=dict(settings))
    assert not applied("freezing")
    assert ("later" in declined("freezing")) == ("freezing" not in settings)
