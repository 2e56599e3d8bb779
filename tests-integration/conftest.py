import multiprocessing
import os
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest

# Each run compiles its own graphs, even where runs share a cache folder for their C++ kernels.
os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = uuid.uuid4().hex

import torch
from installed import PACKAGES


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    for package in PACKAGES:
        package.disable()


@pytest.fixture
def processes():
    """Two new processes. They fork from a server that has imported torch and compiled nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._inductor.compile_fx", "torch.distributed.fsdp"])
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        yield pool
