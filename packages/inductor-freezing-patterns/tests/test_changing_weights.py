"""After any visible write, the next call gives the new model's result."""

import copy

import pytest
import torch
from helpers import Net, applied, assert_matches, batch_norm, declined
from torch import nn
from torch._inductor import config
from torch._inductor.pattern_matcher import Arg, CallFunction

import inductor_freezing_patterns as ifp

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]


def model():
    """Folded, merged, packed and tiny constants."""
    return Net(
        lambda m, x: m.a(y := m.bn(m.conv(x)).flatten(1)) * m.b(y) * m.gain,
        conv=nn.Conv2d(4, 4, 3),
        bn=batch_norm(4),
        a=nn.Linear(16, 2),
        b=nn.Linear(16, 2),
        gain=torch.tensor(2.0),
    )


class Checked:
    """A frozen model, compared with eager at each call."""

    def __init__(self, net, x=None, **compile_options):
        ifp.enable()
        self.net, self.x = net, torch.randn(2, 4, 4, 4) if x is None else x
        self.compiled = torch.compile(net, fullgraph=True, **compile_options)
        self()

    def __call__(self):
        state = copy.deepcopy(self.net.state_dict())
        with torch.no_grad():
            got = self.compiled(self.x)
            assert_matches(got, self.net(self.x))
        torch.testing.assert_close(self.net.state_dict(), state, atol=0, rtol=0)
        return got


def test_each_tensor_is_followed_without_compiling_again():
    net = model()
    check = Checked(net)
    tensors = [tensor for tensor in net.state_dict().values() if tensor.is_floating_point()]
    for tensor in tensors:
        tensor.add_(0.5)
        check()
        check()
    assert (applied("freezing"), applied("weight refresh")) == (1, len(tensors))


def test_load_state_dict_after_disable():
    net = model()
    check = Checked(net)
    ifp.disable()
    net.load_state_dict(model().state_dict())
    check()


@pytest.mark.parametrize("flavour", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizer_steps(flavour):
    net = model()
    check, optimizer = Checked(net), torch.optim.Adam(net.parameters(), lr=0.05, **flavour)
    for _ in range(12):
        net(check.x).square().sum().backward()
        optimizer.step()
        check()
    assert applied("freezing") == 1


def test_a_training_pass_updates_batch_norm():
    net = model()
    check = Checked(net)
    net.train()(check.x * 3)
    net.eval()
    check()


def test_compiled_training_keeps_its_gradients_and_is_seen_afterwards():
    net = Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 4))
    check, reference = Checked(net, torch.randn(3, 4)), copy.deepcopy(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    check.compiled(check.x).sum().backward()
    reference(check.x).sum().backward()
    torch.testing.assert_close(net.a.weight.grad, reference.a.weight.grad)
    torch.compile(optimizer.step, backend="aot_eager")()
    assert not torch.equal(net.a.weight, reference.a.weight)
    check()
    assert applied("freezing") == 1


def test_tied_weights():
    net = Net(lambda m, x: m.head(m.embed(x)) * 3, embed=nn.Embedding(9, 4), head=nn.Linear(4, 9))
    net.head.weight = net.embed.weight
    check = Checked(net, torch.arange(5))
    net.embed.weight.detach()[2].neg_()
    check()
    assert applied("fold_linear") == 1


def test_new_storage_compiles_again():
    net = model()
    check = Checked(net)
    vector = nn.utils.parameters_to_vector(net.parameters())
    nn.utils.vector_to_parameters(vector * 2, net.parameters())
    check()
    assert "other memory" in declined("weight refresh")


def test_values_that_no_longer_fold_compile_again():
    net = Net(lambda m, x: m.a(x) / m.c, a=nn.Linear(4, 4), c=torch.ones(4))
    check = Checked(net, torch.randn(3, 4))
    net.c.detach()[0] = 0
    assert check().isinf().any()
    assert "not finite" in declined("weight refresh")


def test_a_registered_pattern_may_read_values():
    @ifp.register_freezing_graph_pattern(
        CallFunction(torch.ops.aten.pow.Tensor_Tensor, Arg(), Arg())
    )
    def constant_exponent(match, base, exponent):
        value = getattr(match.graph.owning_module, exponent.target)
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            match.output_node().args = (base, value.item())
        match.output_node().target = torch.ops.aten.pow.Tensor_Scalar

    net = Net(lambda m, x: x**m.power, power=torch.tensor(2.0))
    check = Checked(net, torch.rand(4))
    net.power.detach().add_(1)
    check()
    assert applied("registered pattern") == 2


def test_results_made_from_weights_alone_belong_to_the_caller():
    net = Net(lambda m, x: (m.a(x), m.c * 2, m.c.clone()), a=nn.Linear(4, 4), c=torch.randn(9))
    check, original = Checked(net, torch.randn(3, 4)), net.c.detach().clone()
    for result in check():
        result.zero_()
    check()
    assert torch.equal(net.c, original)


@pytest.mark.parametrize("weight_first", [False, True])
def test_a_weight_added_to_a_conv_is_not_written_to(weight_first):
    def forward(m, x):
        return (m.table + m.conv(x) if weight_first else m.conv(x) + m.table).relu()

    table = torch.randn(2, 4, 4, 4).to(memory_format=torch.channels_last)
    net = Net(forward, conv=nn.Conv2d(4, 4, 1), table=table)
    Checked(net.to(memory_format=torch.channels_last))()


def test_sizes_that_depend_on_weights():
    net = Net(lambda m, x: m.a(x) * 2 + x[:, m.c > 0].sum(), a=nn.Linear(4, 4), c=torch.randn(4))
    check = Checked(net, torch.randn(3, 4))
    net.c.detach().neg_()
    check()
    assert applied("fold_linear") == 1


def test_weights_without_a_version_counter_are_not_frozen():
    with torch.inference_mode():
        net = Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 4))
        check = Checked(net, torch.randn(3, 4))
        net.a.weight.mul_(2)
        check()
    assert "inference_mode" in declined("freezing a weight")


def test_refresh_under_inference_mode_and_autocast(device):
    net, x = Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 4)), torch.randn(3, 4)
    compiled = torch.compile(net)
    for _ in range(2):
        with ifp.enable(), torch.inference_mode(), torch.autocast(device, torch.bfloat16):
            assert_matches(compiled(x), net(x), 2e-2)
        net.a.weight.detach().neg_()
    assert applied("freezing") == applied("weight refresh") == 1


def test_a_buffer_that_the_graph_updates():
    net = Net(lambda m, x: m.a(x) + m.total.add_(1), a=nn.Linear(4, 4))
    net.register_buffer("total", torch.zeros(4))
    reference, x = copy.deepcopy(net), torch.randn(3, 4)
    with ifp.enable(), torch.no_grad():
        compiled = torch.compile(net)
        for _ in range(3):
            assert_matches(compiled(x), reference(x))
    assert not applied("weight refresh")


def test_more_instances_than_the_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=4):
        for _ in range(6):
            Checked(nn.Linear(4, 4), torch.randn(3, 4))
    assert applied("freezing") == 2
    assert "recompile limit" in declined("freezing")


def test_discarding_parameters_still_works():
    net, x = Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 4)), torch.randn(3, 4)
    with ifp.enable(), torch.no_grad(), config.patch(freezing_discard_parameters=True):
        want, compiled = net(x), torch.compile(net)
        assert_matches([compiled(x), compiled(x)], [want, want])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_cuda_graphs_replay_the_new_weights(device):
    net = model()
    check = Checked(net, mode="reduce-overhead")
    for _ in range(3):
        check()
    net.load_state_dict(model().state_dict())
    check()
    assert applied("freezing") == applied("weight refresh") == 1
