"""Two gloo ranks train a fused network under DDP and FSDP2, and match an unfused one."""

import contextlib
import datetime
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from reported import replays
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from twins import (
    WARM_CALLS,
    assert_gradients_match,
    assert_matches,
    generator_states,
    gradients,
    seed,
)

import dvm_graph_fusion as dvm

pytestmark = pytest.mark.slow

RANKS = 2


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.dropout = nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(0.2)

    def forward(self, x):
        return x + self.dropout(self.gate(self.norm(x)).sin() * x)


class Network(nn.Module):
    def __init__(self, heads):
        super().__init__()
        # FSDP2's hooks make a block run eagerly, and its parts are replayed on gathered weights.
        self.blocks = nn.Sequential(nn.Sequential(Gated()), nn.Sequential(Gated(), Gated()))
        self.norm = nn.BatchNorm1d(8)  # DDP broadcasts its buffers before a forward pass.
        self.heads = nn.ModuleList(nn.Linear(8, 4) for _ in range(heads))

    def forward(self, x, head):
        return self.heads[head](self.norm(self.blocks(x)).tanh())


def wrapped(model, case):
    if case != "fsdp2":
        return DistributedDataParallel(model, find_unused_parameters=case == "ddp-unused")
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def local(tensors):
    """Copies of this rank's part of each."""
    return {
        name: None if x is None else getattr(x, "to_local", x.detach)().detach().clone()
        for name, x in tensors.items()
    }


def train(case, order=None):
    """Each rank has its own data and masks. Inference between steps must see the new weights."""
    seed(0)
    # With unused parameters, each rank has a head of its own, and nobody uses the third.
    heads, head = (3, dist.get_rank()) if case == "ddp-unused" else (1, 0)
    model = Network(heads)
    model = wrapped(dvm.fuse(model) if order == "fuse-then-wrap" else model, case)
    model = dvm.fuse(model) if order == "wrap-then-fuse" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seed(1 + dist.get_rank())
    steps, replayed = [], 0
    for number in range(2 * WARM_CALLS):
        accumulates = case == "ddp-no_sync" and number % 2 == 0
        dvm.report(clear=True)
        with model.no_sync() if accumulates else contextlib.nullcontext():
            output = model.train()(torch.randn(6, 8), head)
            output.square().mean().backward()
        replayed += replays()
        found = local(gradients(model))
        if not accumulates:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            inferred = None if accumulates else model.eval()(torch.randn(6, 8), head)
        state = local(model.state_dict()), generator_states("cpu")
        steps.append(((output, inferred, state), found))
    return steps, replayed


def check(case, order, expected):
    """It compares only after training, so that a mismatch leaves no rank waiting for the other."""
    actual, replayed = train(case, order)
    for number, (ours, eager) in enumerate(zip(actual, expected, strict=True)):
        assert_matches(ours[0], eager[0], f"step {number}")
        assert_gradients_match(ours[1], eager[1], f"step {number}/gradients")
    assert replayed, "no call was replayed in training"


CASES = ["ddp", "ddp-unused", "ddp-no_sync", "fsdp2"]
ORDERS = ["fuse-then-wrap", "wrap-then-fuse"]


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=1)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=RANKS, rank=rank)
    failures = []
    try:
        for case in CASES:
            expected, _ = train(case)
            for order in ORDERS:
                try:
                    check(case, order, expected)
                except AssertionError:
                    failures.append(f"{case}, {order}: {traceback.format_exc()}")
    finally:
        dist.destroy_process_group()
    assert not failures, "\n".join(failures)


def test_ddp_and_fsdp2_match_eager(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), RANKS)
