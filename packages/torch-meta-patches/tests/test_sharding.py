"""A user's own FSDP2 and DTensor code, as one rank over the fake process group."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from torch_meta_patches import enable, measure

RANKS, WIDTH, ROWS = 4, 64, 8
BLOCK = 2 * WIDTH * 4 * WIDTH


@pytest.fixture(autouse=True)
def _fake_group():
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    yield
    dist.destroy_process_group()


def network(device="meta"):
    def block():
        up, down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)
        return nn.Sequential(up, nn.ReLU(), down)

    with torch.device(device):
        return nn.Sequential(block(), block(), block())


def sharded(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def split(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def step(model, device="meta", dtype=torch.float32):
    with measure(model) as cost:
        model(torch.ones(ROWS, WIDTH, device=device, dtype=dtype)).sum().backward()
    return cost


def traffic(cost):
    return {(each.name, each.ranks): (each.calls, each.bytes) for each in cost.communication}


@pytest.mark.parametrize("mesh_device", ["cuda", "cpu", "meta"])
def test_fsdp_by_hand(patched, mesh_device):
    cost = step(sharded(network(), dist.init_device_mesh(mesh_device, (RANKS,))))
    assert cost.flops == step(network()).flops
    assert cost.timeline[0].weights == 4 * 3 * BLOCK // RANKS
    # Only one block's weights are whole at a time, and they are freed afterwards.
    assert max(memory.weights for memory in cost.timeline) == cost.timeline[0].weights + 4 * BLOCK
    assert cost.timeline[-1].weights == cost.timeline[-1].gradients == cost.timeline[0].weights
    assert traffic(cost) == {
        ("all_gather", RANKS): (6, 6 * 4 * BLOCK),
        ("reduce_scatter", RANKS): (3, 3 * 4 * BLOCK),
    }


@pytest.mark.parametrize(
    "options",
    [{}, {"reshard_after_forward": False}, {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)}],
)
def test_fsdp_on_meta_costs_what_it_does_on_the_cpu(options):
    costs = []
    with enable(like="cpu"):
        for device in ("cpu", "meta"):
            model = sharded(network(device), dist.init_device_mesh("cpu", (RANKS,)), **options)
            step(model, device)
            costs.append(step(model, device))
    real, predicted = costs
    assert (predicted.at_peak, predicted.flops) == (real.at_peak, real.flops)
    assert predicted.communication == real.communication


def test_hybrid_sharding_costs_what_it_does_on_the_cpu():
    with enable(like="cpu"):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        real, predicted = (step(sharded(network(d), mesh), d) for d in ("cpu", "meta"))
    assert (predicted.at_peak, predicted.flops) == (real.at_peak, real.flops)
    assert traffic(predicted) == traffic(real)
    assert traffic(predicted)["all_reduce", 2] == (3, 3 * 4 * BLOCK // 2)


def test_a_model_that_was_sharded_before_the_patches_were_on():
    cost = step(sharded(network(), dist.init_device_mesh("cpu", (RANKS,))))
    assert cost.timeline[0].weights == 4 * 3 * BLOCK // RANKS


def test_a_model_that_is_converted_after_sharding(patched):
    mesh = dist.init_device_mesh("cuda", (RANKS,))
    late, early = sharded(network(), mesh).bfloat16(), sharded(network().bfloat16(), mesh)
    assert step(late, dtype=torch.bfloat16).at_peak == step(early, dtype=torch.bfloat16).at_peak


def test_shards_count_while_the_whole_weights_are_kept(patched):
    model = network()
    fully_shard(model, mesh=dist.init_device_mesh("cuda", (RANKS,)))
    with torch.no_grad():
        model(torch.ones(ROWS, WIDTH, device="meta"))
    with measure(model) as cost:
        pass
    assert cost.peak_bytes == 4 * 3 * (BLOCK + BLOCK // RANKS)


def test_stock_still_refuses_meta_parameters_once_the_patches_are_off():
    with enable():
        model = sharded(network(), dist.init_device_mesh("cpu", (RANKS,)))
    with pytest.raises(RuntimeError, match="materialized"):
        model(torch.ones(ROWS, WIDTH, device="meta"))


def test_tensor_parallelism_by_hand(patched):
    cost = step(split(network(), dist.init_device_mesh("cuda", (RANKS,))))
    assert cost.flops == step(network()).flops // RANKS
    assert cost.at_peak.weights == 4 * 3 * BLOCK // RANKS
    # The first block's input needs no gradient.
    assert traffic(cost) == {("all_reduce", RANKS): (5, 5 * 4 * ROWS * WIDTH)}


def test_tensor_parallelism_costs_what_it_does_on_the_cpu():
    with enable(like="cpu"):
        mesh = dist.init_device_mesh("cpu", (RANKS,))
        predicted, real = step(split(network(), mesh)), step(split(network("cpu"), mesh), "cpu")
    assert (predicted.at_peak, predicted.flops) == (real.at_peak, real.flops)


def test_a_collectives_result_is_held_once():
    """Gathering along the sequence is the peak here, as it can be in sequence parallelism."""
    peaks = []
    with enable(like="cpu"), torch.no_grad():
        for device in ("cpu", "meta"):
            layer = nn.Linear(WIDTH, RANKS, device=device)
            mesh = dist.init_device_mesh("cpu", (RANKS,))
            parallelize_module(layer, mesh, ColwiseParallel(input_layouts=Shard(1)))
            with measure(layer) as cost:
                layer(torch.ones(2, ROWS, WIDTH, device=device))
            peaks.append(cost.at_peak)
    assert peaks[0] == peaks[1]


def test_dtensors_planning_is_not_counted(patched):
    """It tries each new op on whole tensors, and remembers the answer."""
    model = nn.Linear(24, 4096, device="meta")
    plan = ColwiseParallel(use_local_output=False)
    parallelize_module(model, dist.init_device_mesh("cuda", (RANKS,)), plan)
    costs = []
    for _ in range(2):
        with torch.no_grad(), measure(model) as cost:
            nn.functional.hardswish(model(torch.ones(100, 24, device="meta")))
        costs.append((cost.peak_bytes, cost.flops))
    assert costs[0] == costs[1]
    assert costs[0][1] == 2 * 100 * 24 * 1024


def test_both_together_with_an_optimizer(patched):
    mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(network(), mesh["tp"]), mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters())
    with measure(model) as cost:
        model(torch.ones(ROWS, WIDTH, device="meta")).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert cost.timeline[-1].optimizer == 2 * 4 * 3 * BLOCK // RANKS
    assert cost.flops == step(network()).flops // 2


def test_plain_collectives_are_listed():
    with measure(nn.Identity()) as cost:
        part = torch.ones(10, device="meta")
        dist.all_reduce(part)
        dist.broadcast(part, 0)
        dist.all_gather([torch.empty_like(part) for _ in range(RANKS)], part)
    assert traffic(cost) == {
        ("all_gather", RANKS): (1, 160),
        ("all_reduce", RANKS): (1, 40),
        ("broadcast", RANKS): (1, 40),
    }
    assert "all_gather among 4 ranks: 160 B" in repr(cost)
