"""Many shapes, models and threads, and the memory that they take."""

import copy
import gc
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import Net, applied, assert_matches, batch_norm, bytes_in_use, declined
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import inductor_freezing_patterns as ifp
from inductor_freezing_patterns import _compat
from inductor_freezing_patterns._weights.constant import Constant

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("device")]

WIDTH = 256


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """These tests collect often, and need not visit what the earlier ones have imported."""
    torch.compiler.reset()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _enabled_without_gradients():
    gc.collect()
    with ifp.enable(), torch.no_grad():
        yield


def gated(width=WIDTH):
    layers = {name: nn.Linear(width, width) for name in "abc"}
    return Net(lambda m, x: m.c(m.a(x) * m.b(x)), **layers)


def check(compiled, net, rows=3, width=WIDTH):
    x = torch.randn(rows, width)
    assert_matches(compiled(x), net(x))


def held():
    gc.collect()
    return ifp.report().bytes_held


@pytest.mark.parametrize("is_amd", [True, False], ids=["amd", "intel"])
@pytest.mark.parametrize("dynamic", [None, False], ids=["automatic", "static"])
def test_graphs_share_their_constants_and_refresh_them_once(dynamic, is_amd, device, monkeypatch):
    monkeypatch.setattr(_compat, "is_amd_with_avx512", lambda: is_amd)
    net, start = gated(), held()
    compiled = torch.compile(net, dynamic=dynamic)
    check(compiled, net, 2)
    first, in_use = held() - start, bytes_in_use("cpu")
    for rows in (64, 1, 2):
        check(compiled, net, rows)
    assert applied("freezing") >= 3
    assert net.a.weight.nbytes * 2 <= held() - start <= first
    assert device == "cuda" or bytes_in_use("cpu") <= in_use

    updated, update = [], Constant.update
    monkeypatch.setattr(Constant, "update", lambda c, value: (updated.append(c), update(c, value)))
    net.a.weight.data.neg_()
    for rows in (64, 1, 2):
        check(compiled, net, rows)
    assert applied("weight refresh") == 1
    # MKL needs the plain weight beside the packed one, for other numbers of rows.
    stays_with_mkl = device == "cpu" and dynamic is False and not is_amd
    assert len(set(updated)) == len(updated) == (2 if stays_with_mkl else 1)


def test_convolutions_share_theirs(device):
    net = Net(lambda m, x: m.bn(m.conv(x)).relu(), conv=nn.Conv2d(32, 32, 3), bn=batch_norm(32))
    compiled, sizes = torch.compile(net), []
    for shape in [(2, 32, 8, 8), (3, 32, 9, 9), (1, 32, 12, 12)]:
        x = torch.randn(shape)
        assert_matches(compiled(x), net(x))
        sizes.append(held())
    assert applied("freezing") == 3
    # On CUDA, Inductor chooses another memory format for dynamic sizes.
    assert sizes[-1] == sizes[1 if device == "cuda" else 0]


@pytest.mark.parametrize("how", ["module", "argument"])
def test_the_constants_go_when_the_model_goes(how):
    start, net, x = held(), gated(), torch.randn(3, WIDTH)
    if how == "module":
        torch.compile(net)(x)
    else:
        torch.compile(lambda model, x: model(x))(net, x)
    weights = [weakref.ref(weight) for weight in net.parameters()]
    storages = [StorageWeakRef(weight.untyped_storage()) for weight in net.parameters()]
    assert held() > start
    in_use, own = bytes_in_use(x.device.type), sum(p.nbytes for p in net.parameters())
    constants = held() - start
    del net
    assert held() == start
    assert all(weight() is None for weight in weights)
    assert all(storage.expired() for storage in storages)
    assert bytes_in_use(x.device.type) <= in_use - own - constants


def test_the_constants_of_a_subclass_go_when_the_model_goes():
    from torch.testing._internal.two_tensor import TwoTensor

    start = held()
    net = Net(lambda m, x: x @ m.w.cos(), w=TwoTensor(torch.randn(4, 4), torch.randn(4, 4)))
    torch.compile(net)(torch.randn(3, 4))
    inner = weakref.ref(net.w.a)
    assert held() > start
    del net
    assert held() == start
    assert inner() is None


def test_the_constants_go_with_a_reset():
    start, net = held(), gated()
    check(torch.compile(net), net)
    assert held() > start
    torch.compiler.reset()
    assert held() == start


def test_two_models_of_one_class_change_apart():
    nets = [gated(), gated()]
    compiled = [torch.compile(net) for net in nets]
    for changed in (0, 1, 0):
        for function, net in zip(compiled, nets, strict=True):
            check(function, net)
        nets[changed].a.weight.data.neg_()
    nets[0].b.weight.data, nets[1].b.weight.data = nets[1].b.weight.data, nets[0].b.weight.data
    for function, net in zip(compiled, nets, strict=True):
        check(function, net)
    assert applied("freezing") == 2


def test_threads_call_while_another_writes():
    net, x = gated(), torch.randn(3, WIDTH)
    compiled, done = torch.compile(net), threading.Event()

    def on_a_thread(function):
        with torch.no_grad():
            return function(x)

    def serve(x):
        while not done.is_set():
            compiled(x)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(on_a_thread, compiled).result()
        servers = [pool.submit(on_a_thread, serve) for _ in range(3)]
        try:
            for step in range(40):
                net.a.weight.data.copy_(torch.randn(WIDTH, WIDTH) / 16)
                if step % 4 == 0:
                    net.b.weight.data = torch.randn(WIDTH, WIDTH) / 16
                assert_matches(pool.submit(on_a_thread, compiled).result(), net(x))
        finally:
            done.set()
        for server in servers:
            server.result()
    assert applied("weight refresh") >= 40


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_write_that_is_still_running_during_the_refresh(device):
    net = gated(4)
    compiled, started, resume = torch.compile(net), threading.Lock(), threading.Lock()
    check(compiled, net, width=4)
    started.acquire(), resume.acquire()

    def write_slowly():
        """As a kernel does: take the pointer, and go on writing through it."""
        elements = net.a.weight.data.numpy()
        elements[:2] = 1
        started.release()
        resume.acquire()
        elements[2:] = -1

    writer = threading.Thread(target=write_slowly)
    writer.start()
    started.acquire()
    try:
        compiled(torch.randn(3, 4))
    finally:
        resume.release()
        writer.join()
    check(compiled, net, width=4)


def test_shared_weights_take_no_more_memory_and_stay_the_models_own(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    net, start = gated(), held()
    reference, compiled = copy.deepcopy(net), torch.compile(net)
    with ifp.enable(share_weights=True):
        for rows in (3, 64):
            check(compiled, reference, rows)
    assert applied("share_weights") == 1
    assert net.b.weight.data_ptr() == net.a.weight.data_ptr() + net.a.weight.nbytes
    assert held() - start == 2 * net.a.bias.nbytes

    def assert_is_the_reference(state):
        torch.testing.assert_close(state, reference.state_dict(), atol=0, rtol=0)

    saved = io.BytesIO()
    torch.save(net.state_dict(), saved)
    assert_is_the_reference(torch.load(io.BytesIO(saved.getvalue())))
    safetensors.save_model(net, tmp_path / "model.safetensors")
    loaded = safetensors.load_file(tmp_path / "model.safetensors", device=str(net.a.weight.device))
    assert_is_the_reference(loaded)
    assert_is_the_reference(copy.deepcopy(net).state_dict())

    net.load_state_dict(gated().state_dict())
    check(compiled, net)
    backup = net.a.weight.data
    values = backup.clone()
    net.a.weight.data = values * 2
    check(compiled, net)
    net.b.weight.data.neg_()
    check(compiled, net)
    assert torch.equal(backup, values)
    address = net.b.weight.data_ptr()
    net.a.weight.data = values * 3  # With nobody holding its place, it moves back in.
    check(compiled, net)
    assert net.b.weight.data_ptr() == address == net.a.weight.data_ptr() + values.nbytes
    assert held() - start == 2 * net.a.bias.nbytes
    assert applied("freezing") == 2


def test_shared_weights_that_a_later_graph_has_to_copy():
    net = gated()
    compiled, scaled = torch.compile(net), torch.compile(lambda x: net.a(x) * 3)
    with ifp.enable(share_weights=True):
        check(compiled, net)
        for _ in range(3):
            check(scaled, lambda x: net.a(x) * 3)
            check(compiled, net)
            net.a.weight.data.neg_()
            net.b.weight.data.add_(0.01)
    assert applied("fold_linear") == applied("share_weights") == 1
    assert "another way" in declined("share_weights")
    assert applied("freezing") == 2


def test_weights_with_another_alias_are_not_moved():
    net = gated()
    alias, compiled = net.a.weight.data, torch.compile(net)
    with ifp.enable(share_weights=True):
        check(compiled, net)
    alias.neg_()
    assert torch.equal(net.a.weight, alias)
    check(compiled, net)
    assert "other tensors" in declined("share_weights")


def test_a_llama_with_shared_weights_holds_about_what_eager_holds(device):
    transformers = pytest.importorskip("transformers")
    width = 2048 if device == "cuda" else 256  # large beside cuBLAS's workspaces
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes, **heads)
    model, tokens = transformers.LlamaModel(config).eval(), torch.randint(64, (2, 8))
    want, in_use = model(tokens).last_hidden_state, bytes_in_use(device)
    with ifp.enable(share_weights=True):
        assert_matches(torch.compile(model)(tokens).last_hidden_state, want)
    assert applied("share_weights") == 2
    assert bytes_in_use(device) - in_use < 0.1 * sum(p.nbytes for p in model.parameters())
