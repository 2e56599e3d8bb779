"""Two gloo ranks train a compiled or fused network and match eager."""

import datetime
import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from installed import BACKENDS, dvm, enabled, replays
from networks import DROPOUT, WARM_CALLS, inference_step, training_step
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.slow


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.dropout = nn.Linear(8, 8), nn.Dropout(DROPOUT)

    def forward(self, x):
        return self.dropout(self.gate(x).sin() * x)


def with_ddp(model, speed_up):
    model = DistributedDataParallel(model)
    speed_up(model)
    return model


def with_fsdp2(model, speed_up):
    mesh = init_device_mesh("cpu", (2,))
    speed_up(model[0])
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(parallel, speed_up):
    """Each rank has its own data and masks. Inference between steps must see the new weights."""
    torch.compiler.reset()
    torch.manual_seed(0)
    # FSDP2's hooks keep fuse from replaying a block, so the block needs a part.
    model = parallel(nn.Sequential(nn.Sequential(Gated()), nn.Linear(8, 4)), speed_up)
    torch.manual_seed(dist.get_rank())
    results = []
    for x in torch.randn(WARM_CALLS, 4, 8):
        output, gradients, *_ = training_step(model, x)
        local = [getattr(gradient, "to_local", gradient.detach)() for gradient in gradients]
        results.append((output, local, inference_step(model, x)))
    return results


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    try:
        for parallel in (with_ddp, with_fsdp2):
            expected = train(parallel, lambda model: None)
            for backend in BACKENDS:
                counters.clear()
                with enabled():
                    actual = train(parallel, partial(nn.Module.compile, backend=backend))
                torch.testing.assert_close(actual, expected)
                assert counters["aot_autograd"]["total"] >= 2
            if dvm:
                assert dvm.report().regions
                with enabled(), replays():
                    torch.testing.assert_close(train(parallel, dvm.fuse), expected)
    finally:
        dist.destroy_process_group()


def test_ddp_and_fsdp2_match_eager(processes, tmp_path):
    list(processes.map(run_rank, range(2), [tmp_path / "store"] * 2))
