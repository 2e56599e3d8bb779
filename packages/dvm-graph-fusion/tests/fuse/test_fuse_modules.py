import copy
import gc
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reported import replays, why_not
from support import DEVICES, assert_same, fused_ops, sample
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dvm_graph_fusion as dvm
from dvm_graph_fusion._routes.fuse import callable as fused_callable
from dvm_graph_fusion._routes.fuse.modules import fused_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh() * x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def twins(model, device="cpu", **options):
    return dvm.fuse(copy.deepcopy(model.to(device)), **options), model


def step(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))


def calls_of(name):
    return next(one for one in dvm.report().callables if one.name == name)


def test_fuse_works_in_place_and_unfuse_undoes_it():
    model, x = Model(), sample((3, 8))
    before = [dict(vars(module)) for module in model.modules()]
    expected = model(x)
    assert dvm.fuse(model) is model
    for _ in range(3):
        assert_same(model(x), expected)
    assert dvm.unfuse(model) is model
    assert [vars(module) for module in model.modules()] == before
    model(x)
    assert (calls_of("Model").calls, calls_of("Model").replayed) == (3, 2)


def test_a_module_that_logs_gains_from_its_children_and_the_report_names_the_line():
    (fused, eager), log, x = twins(Model()), [], sample((3, 8))

    def hook(*_):
        log.append(None)

    fused.register_forward_hook(hook)
    for _ in range(6):
        assert_same(step(fused, x), step(eager, x))
    assert len(log) == 6
    (reason,) = calls_of("Model").reasons
    assert (reason.detail, reason.count) == ("it changes log", 6)
    assert reason.subject == f"{__file__}:{hook.__code__.co_firstlineno + 1}"
    assert calls_of("Model.blocks.*").replayed == 6
    assert "it changes log" in str(dvm.report(clear=True))
    assert not (dvm.report().callables or dvm.report().regions)


def test_a_stack_learns_from_its_first_layers_and_each_layer_retries_by_itself():
    model, log, x = nn.Sequential(*(Block() for _ in range(5))), [], sample((3, 8))
    for layer in model[:2]:
        layer.register_forward_hook(lambda *_: log.append(None))
    expected = model(x)
    dvm.fuse(model)
    for _ in range(3):
        model(x)
    reasons = {reason.detail: reason.count for reason in calls_of("Sequential.*").reasons}
    assert reasons["the layers before it cannot be replayed, for this line"] == 3
    for _ in range(128):
        model(x)
    dvm.report(clear=True)
    assert_same(model(x), expected)
    assert calls_of("Sequential.*").replayed == 3


def test_new_weights_need_no_new_recording():
    (fused, eager), x = twins(Model()), sample((3, 8))
    for _ in range(4):
        state = Model().state_dict()
        for model in (fused, eager):
            model.load_state_dict(state, assign=True)
        assert_same(step(fused, x), step(eager, x))
    assert replays() == 3


def test_shapes_that_never_repeat_are_not_recorded_and_wake_no_children():
    model = dvm.fuse(Model())
    for rows in range(1, 100):
        model(sample((rows, 8)))
    (entry,) = dvm.report().callables
    assert [r.count for r in entry.reasons if r.detail == "it was recorded"] == [1]
    assert not dvm.report().regions


def test_recordings_that_do_not_pay_get_rarer_and_are_bounded(monkeypatch):
    monkeypatch.setattr(fused_callable, "MAX_RECORDINGS", 3)
    model = dvm.fuse(Block())
    for rows in range(1, 40):
        model(sample((rows, 8))), model(sample((rows, 8)))
    assert [r.count for r in calls_of("Block").reasons if r.detail == "it was recorded"] == [7]
    assert len(fused_of(model).recordings) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_nothing_keeps_a_deleted_model_or_its_inputs_alive(device):
    gc.collect()
    gc.disable()
    try:
        model, x = dvm.fuse(Model().to(device)), sample((3, 8), device=device)
        for _ in range(6):
            model(x).sum().backward()
        assert replays() == 5
        references = [weakref.ref(held) for held in (model, x, *model.parameters())]
        del model, x
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_replica_runs_with_its_own_weights():
    model, x = dvm.fuse(nn.Linear(8, 8)), sample((3, 8))
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(8), None
    for _ in range(4):
        model(x)
        assert_same(replica(x), x)


def test_a_module_with_a_state_of_its_own_is_copied_unfused():
    assert fused_of(copy.deepcopy(dvm.fuse(nn.GRU(2, 2)))) is None


def test_a_debugger_sees_every_line():
    model, x, seen = dvm.fuse(Model()), sample((3, 8)), []
    model(x), model(x)

    def trace(frame, event, _):
        seen.append(frame.f_code)

    sys.settrace(trace)
    try:
        model(x)
        assert sys.gettrace() is trace
    finally:
        sys.settrace(None)
    assert seen.count(Block.forward.__code__) == 2
    assert replays() == 1 and "a debugger" in why_not()


def test_transforms_modes_and_torch_compile_see_eagers_ops():
    (fused, eager), x = twins(Model()), sample((3, 8)).requires_grad_()
    step(fused, x), step(fused, x)

    def flops(model):
        with FlopCounterMode(display=False) as counter:
            step(model, x)
        return counter.get_total_flops()

    for use in (
        flops,
        lambda model: torch.func.jacrev(model)(x),
        lambda model: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model: torch.autograd.functional.hessian(lambda x: model(x).sum(), x),
        lambda model: torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), x),
        lambda model: torch.compile(model, backend="eager", fullgraph=True)(x),
        lambda model: torch.compile(model.__call__, backend="eager")(x),
    ):
        torch.testing.assert_close(use(fused), use(eager))


@pytest.mark.parametrize("device", DEVICES)
def test_threads_share_a_model(device):
    fused, eager = twins(Model(), device)
    inputs, start = [sample((3, 8), device=device) for _ in range(4)], threading.Barrier(4)

    def work(number):
        start.wait()
        with torch.set_grad_enabled(number % 2 == 0):
            return [fused(inputs[number]) for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(inputs, pool.map(work, range(4)), strict=True):
            assert_same(results, [eager(x)] * 30)
    assert replays() > 60


def test_regions_show_by_name_in_the_profiler():
    model, x = dvm.fuse(Model()), sample((3, 8))
    step(model, x), step(model, x)
    with torch.profiler.profile() as profile:
        step(model, x)
    shown = {event.name for event in profile.events() if re.fullmatch("dvm_.{8}", event.name)}
    assert shown == {region.name for region in dvm.report().regions}


def saved_bytes(y):
    saved = y.grad_fn.saved_tensors
    return sum(x.nbytes for x in saved if not isinstance(x, nn.Parameter))


def test_the_backward_saves_what_is_cheapest():
    layer, x = nn.Linear(8, 64), sample((16, 8))

    def function(x):
        hidden = layer(x)
        return (hidden.sin().exp() * hidden.tanh()).sum()

    fused = dvm.fuse(function)
    fused(x)
    assert (
        saved_bytes(fused(x)) == x.nbytes + 16 * 64 * 4
    )  # Eager saves three more like the second.


def test_a_residual_stream_is_saved_and_not_added_up_again():
    layers, x = nn.ModuleList(nn.Linear(8, 8) for _ in range(6)), sample((16, 8))

    def function(x):
        for layer in layers:
            x = x + layer(x.sin())
        return x.sum()

    fused = dvm.fuse(function)
    for _ in range(3):
        fused(x).backward()
    assert max(region.ops.count("aten.add.Tensor") for region in dvm.report().regions) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_batch_norm_dropout_and_activations_in_place_train(device):
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.3), nn.SiLU(True)]
    fused, eager = twins(nn.Sequential(*layers), device)
    for seed in range(6):
        outcomes = []
        for model in (fused, eager):
            torch.manual_seed(seed)
            x = sample((3, 2, 6, 6), device=device)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                loss = model(x).sum() + model(x * 2).square().sum()  # two forwards, as in a GAN
                gradients = torch.autograd.grad(
                    loss, [p for p in model.parameters() if p.dim() > 1]
                )
            outcomes.append((loss, gradients, list(model.buffers()), torch.rand(2, device=device)))
        assert_same(*outcomes, rtol=1e-4, atol=1e-4)
    assert replays() == 11
    assert {
        "_native_batch_norm_legit_functional",
        "native_batch_norm_backward",
        "relu",
    } <= fused_ops()


def test_a_write_to_a_cache_touches_only_its_row():
    def append(cache, position, x):
        cache.index_copy_(0, position, x.sin() * 2)
        return cache[:2].sum()

    fused, cache = dvm.fuse(append), torch.zeros(1000, 8)
    fused(cache, torch.tensor([0]), sample((1, 8)))
    with torch.profiler.profile(profile_memory=True) as profile:
        fused(cache, torch.tensor([1]), x := sample((1, 8)))
    assert replays() == 1
    assert_same(cache[1:2], x.sin() * 2)
    assert max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes / 10


@pytest.mark.parametrize(("device", "first_replay"), [("cpu", 2), ("meta", 3)])
def test_a_large_model_off_the_cpu_is_recorded_once_a_shape_recurs(device, first_replay):
    with torch.device(device):
        model = nn.Sequential(*(Block() for _ in range(24)))
    dvm.fuse(model)
    for call in range(1, 4):
        model(torch.ones(2, 8, device=device))
        assert replays() == max(0, call + 1 - first_replay)

    dvm.fuse(model)
    for rows in range(1, 9):
        model(torch.ones(rows, 8, device=device))
    assert bool(fused_of(model).recordings) == bool(fused_of(model[0])) == (device == "cpu")
    for _ in range(3):
        model(torch.ones(2, 8, device=device))
    assert fused_of(model).recordings and fused_of(model[0])
