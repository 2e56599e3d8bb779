"""Settings common to every test suite in the workspace."""

import logging
import os
import tempfile

import pytest

# A private cache, so that a pass under test really runs and the user's cache is left alone.
_cache = tempfile.TemporaryDirectory(prefix="inductor-cache-", ignore_cleanup_errors=True)
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", _cache.name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _fake_mode_on_the_main_thread():
    """Without a GPU, a CUDA build of torch 2.11 crashes if its first fake mode's thread ends."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        pass


@pytest.fixture(scope="session", autouse=True)
def _no_structured_traces():
    """pytest adds a handler to a logger that does not propagate, and torch then traces for it."""
    import torch  # noqa: F401 (sets the logger up)

    if "TORCH_TRACE" not in os.environ:
        logger = logging.getLogger("torch.__trace")
        logger.propagate, logger.handlers = True, []
