"""After any visible write, the next call gives the new model's result."""

import copy
import io

import pytest
import torch
from helpers import Net, applied, assert_matches, batch_norm, declined
from torch import nn
from torch._inductor import config
from torch._inductor.pattern_matcher import Arg, CallFunction
from torch.nn.utils import prune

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
    # The graph reads the gain where it lies, so that write needs no refresh.
    assert (applied("freezing"), applied("weight refresh")) == (1, len(tensors) - 1)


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


WRITES = {
    "data": lambda p: p.data.mul_(-2),
    "slice of data": lambda p: p.data[:1].fill_(3),
    "out": lambda p: torch.neg(p.detach().clone(), out=p.data),
    "foreach": lambda p: torch._foreach_add_([p.detach()], 1),
    "init": lambda p: nn.init.normal_(p.data),
    "storage": lambda p: p.untyped_storage().copy_(torch.randn_like(p).untyped_storage()),
    "new memory": lambda p: setattr(p, "data", p.data * 2),
    "set_": lambda p: p.requires_grad_(False).set_(p.data + 1).requires_grad_(),
}


def test_every_way_to_write_is_followed_without_compiling_again():
    net = model()
    check = Checked(net)
    for write in WRITES.values():
        for weight in (net.conv.weight, net.b.weight):
            before = check()
            write(weight)
            assert not torch.equal(check(), before)
    net.gain.data = net.gain.data + 1
    check()
    assert (applied("freezing"), applied("weight refresh")) == (1, 2 * len(WRITES) + 1)


def test_a_write_to_a_list_through_data():
    net, trained = model(), [p.detach() for p in model().parameters()]
    check = Checked(net)
    for mode in (torch.enable_grad, torch.inference_mode):
        before = check()
        with mode():
            torch._foreach_lerp_([p.data for p in net.parameters()], trained, 0.25)
        assert not torch.equal(check(), before)
    assert (applied("freezing"), applied("weight refresh")) == (1, 2)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_function_that_writes_through_data(mode):
    net = model()
    check = Checked(net)

    @torch.compile(mode=mode)
    def decay():
        torch._foreach_mul_([p.data for p in net.conv.parameters()], 0.5)

    for gradients in (True, False):
        for _ in range(4):  # The third call replays a CUDA graph.
            before = check()
            with torch.set_grad_enabled(gradients):
                decay()
            assert not torch.equal(check(), before)


def under_inference_mode(net):
    with torch.inference_mode():
        net.a.weight.data = net.a.weight.data * 2


REPLACEMENTS = {
    "a number": lambda net: setattr(net.bn, "eps", 1.0),
    "a buffer": lambda net: setattr(net.bn, "running_var", net.bn.running_var * 2),
    "tying": lambda net: setattr(net.b, "weight", net.a.weight),
    "assigning": lambda net: net.load_state_dict(model().state_dict(), assign=True),
    "pruning": lambda net: prune.l1_unstructured(net.a, "weight", 0.5),
    "an inference tensor": under_inference_mode,
}


@pytest.mark.parametrize("replace", REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_replacement_compiles_again_and_is_followed(replace):
    net = model()
    check = Checked(net)
    replace(net)
    check()
    with torch.inference_mode():
        for parameter in net.parameters():
            parameter.data.mul_(1.5)
    check()
    assert applied("freezing") == 2


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
def test_a_weight_that_becomes_its_own_conjugate():
    net = Net(lambda m, x: x * (m.w * 2), w=torch.randn(4, dtype=torch.complex64))
    check = Checked(net, torch.randn(4, dtype=torch.complex64))
    check()
    net.w.data = net.w.data.conj()
    check()


@config.patch(fx_graph_cache=False)  # On torch 2.11 its key leaves the default dtype out.
def test_graphs_under_other_default_dtypes_share_no_quotient():
    net = Net(lambda m, x: x * (m.counts / 3))
    net.register_buffer("counts", torch.arange(16))
    check = Checked(net, torch.randn(16))
    torch.set_default_dtype(torch.float64)
    try:
        net.counts += 1
        assert check().dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    check()
    assert applied("freezing") == 2


def test_an_alias_taken_before_the_compile_and_functional_batch_norm():
    net = model()
    alias = net.a.weight.data
    check = Checked(net)
    alias.neg_()
    check()
    statistics = net.bn.running_mean, net.bn.running_var
    nn.functional.batch_norm(torch.randn(8, 4) * 5, *statistics, training=True)
    check()
    assert applied("weight refresh") == 2


@pytest.mark.parametrize("flat_first", [True, False], ids=["before", "after"])
def test_a_flat_vector_that_the_parameters_are_views_of(flat_first):
    net = model()
    # On CUDA, a weight that moves to another alignment needs other kernels.
    pieces = [p for p in net.parameters() if flat_first or p.numel() % 4 == 0]
    flat = nn.utils.parameters_to_vector(pieces).detach()
    if flat_first:
        nn.utils.vector_to_parameters(flat, pieces)
    check = Checked(net)
    nn.utils.vector_to_parameters(flat, pieces)
    for _ in range(2):
        check()
        flat.mul_(2)
    check()
    assert applied("freezing") == 1


@pytest.mark.parametrize("dims", [2, 6])
def test_another_view_of_the_same_memory(dims):
    both = torch.randn(2, *[1] * (dims - 2), 4, 4)
    net = Net(lambda m, x: x @ m.w.cos().view(4, 4), w=both[0])
    check = Checked(net, torch.randn(3, 4))
    net.w.data = both[1]
    check()
    assert applied("freezing") == 1
    net.w.data = both[1].mT
    check()
    assert "layout" in declined("weight refresh")


def test_a_storage_that_is_freed_and_filled_again():
    net = model()
    check = Checked(net)
    for weight in (net.a.weight, net.gain):
        storage, size = weight.untyped_storage(), weight.nbytes
        storage.resize_(0)
        storage.resize_(size)
        weight.data.fill_(0.25)
        check()


def test_calls_alone_cause_no_refresh():
    net = Net(lambda m, x: m.head(m.embed(x)) * 3, embed=nn.Embedding(9, 4), head=nn.Linear(4, 9))
    net.head.weight = net.embed.weight  # so kernels read a weight that is also copied
    check = Checked(net, torch.arange(5))
    for _ in range(3):
        check()
    assert (applied("fold_linear"), applied("weight refresh")) == (1, 0)


def test_a_write_through_an_old_pointer_is_seen_once_announced(device):
    net = model()
    exported = torch.from_dlpack(net.a.weight.detach())
    check = Checked(net)
    exported.neg_()
    torch.autograd.graph.increment_version(net.a.weight)
    check()


def test_a_write_is_seen_when_dynamos_guards_are_dropped():
    net = model()
    check = Checked(net, options={"guard_filter_fn": lambda guards: [False] * len(guards)})
    net.a.weight.data.neg_()
    check()
    assert applied("weight refresh") == 1


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_memory_that_others_can_write_is_not_frozen(device):
    net = Net(lambda m, x: m.a(x) * 2 + m.b(x.sin()) * 3, a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    array = net.a.weight.detach().numpy().copy()
    net.a.weight.data = torch.from_numpy(array)
    net.b.share_memory()
    check = Checked(net, torch.randn(3, 4))
    array *= -1
    net.b.weight.detach().numpy()[0] = 1
    check()
    assert "shared, pinned or borrowed" in declined("freezing a weight")
    assert not applied("fold_linear")


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("is_held", [False, True], ids=["alone", "with an alias"])
def test_weights_mapped_from_a_file(device, is_held, tmp_path):
    net = Net(lambda m, x: m.a(x) * 2, a=nn.Linear(4, 4))
    torch.save(net.state_dict(), tmp_path / "weights.pt")
    net.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    alias = net.a.weight.data if is_held else None
    check = Checked(net, torch.randn(3, 4))
    before = check()
    (alias if is_held else net.a.weight.data).neg_()
    assert not torch.equal(check(), before)
    assert applied("fold_linear") == (not is_held)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("is_held", [False, True], ids=["alone", "with its base"])
def test_a_buffer_that_is_a_view_of_a_mapped_file(device, is_held, tmp_path):
    torch.save(torch.randn(4), tmp_path / "scale.pt")
    net = Net(lambda m, x: m.a(x) * m.scale, a=nn.Linear(4, 4))
    net.register_buffer("scale", torch.load(tmp_path / "scale.pt", mmap=True)[...])
    base = net.scale._base if is_held else None
    check = Checked(net, torch.randn(3, 4))
    before = check()
    (base if is_held else net.scale).neg_()
    assert not torch.equal(check(), before)
    assert applied("fold_linear") == (not is_held)


def test_inputs_that_overlap_and_are_written():
    net = Net(lambda m, a, b: (a.add_(1), m.a(b) * 2)[1], a=nn.Linear(8, 8))
    x, y = torch.ones(5, 8), torch.ones(5, 8)
    with ifp.enable(), torch.no_grad():
        compiled = torch.compile(net)
        for _ in range(2):
            assert_matches(compiled(x[1:], x[:-1]), net(y[1:], y[:-1]))
            net.a.weight.data.neg_()
    assert torch.equal(x, y)
    assert "overlap" in declined("freezing a weight")


def test_a_plain_attribute_that_an_unfrozen_compile_saw_first():
    net, x = Net(lambda m, x: x * m.table.cos()), torch.randn(4)
    net.table = torch.randn(4)
    torch.compile(net, backend="eager")(x)
    check = Checked(net, x)
    net.table = torch.randn(4)
    check()
    assert applied("freezing") == 2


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
    torch.save(net.state_dict(), io.BytesIO())  # asks for a pointer, and writes nothing
    check()
    assert applied("registered pattern") == 1
    net.power.data.add_(1)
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
    net.a.weight.data.neg_()
    check()
    assert (applied("freezing"), applied("weight refresh")) == (1, 2)
    net.b.weight.data = net.b.weight.data * 2
    check()
    assert applied("freezing") == 1
    net.gain.data = net.gain.data * 2  # which the recorded kernels read where it was
    check()
    assert applied("freezing") == 2
    assert "holds its address" in declined("weight refresh")
