"""One rank of a job: PyTorch's fake process group, and FSDP2 over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from ..._compat import fake_store
from ..errors import explained
from ..job import Job
from .structure import blocks_of, shared_parameters


@contextmanager
def first_rank(job: Job, device: str = "meta") -> Iterator[Any]:
    """The job's device mesh, as rank 0 sees it. Where shards are uneven, it has the largest."""
    with explained("cannot start PyTorch's fake process group"):
        dist.init_process_group("fake", rank=0, world_size=job.gpus, store=fake_store())
    try:
        shape = job.fsdp, job.tensor_parallel
        yield dist.init_device_mesh(device, shape, mesh_dim_names=("fsdp", "tensor_parallel"))
    finally:
        dist.destroy_process_group()


def shard(model: Any, mesh: Any) -> None:
    """``fully_shard`` on each block, and then on the root for whatever is left."""
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    shared = shared_parameters(model)
    scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
    with explained(f"FSDP cannot shard {type(model).__name__}"):
        for block in blocks_of(model):
            if shared.isdisjoint(block.parameters()):
                fully_shard(block, mesh=mesh, ignored_params=scalars)
        fully_shard(model, mesh=mesh, ignored_params=scalars)
    if hasattr(model, "generate"):  # It runs an encoder without calling the root.
        register_fsdp_forward_method(model, "generate")
