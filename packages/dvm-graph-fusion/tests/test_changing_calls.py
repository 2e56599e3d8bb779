"""Numbers, shapes and shared memory change between calls, and between processes."""

import json
import os
import subprocess
import sys

import changing_calls
import pytest
from support import ALL_ROUTES, DEVICES


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ALL_ROUTES)
def test_each_call_agrees_with_eager_in_two_processes(route, device, request, tmp_path):
    seeds = {"backend": 4, "inductor": 2, "fuse": 30}[route]
    seeds *= 15 if request.config.getoption("--all-samples") else 1

    def in_new_process(call_seed):
        command = [sys.executable, changing_calls.__file__, route, str(seeds), call_seed, device]
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return json.loads(subprocess.check_output(command, env=environment, text=True))

    first, second = in_new_process("first"), in_new_process("second")
    for counts in (first, second):
        assert counts["regions"] >= seeds
        assert 0 < counts["eager"] < counts["calls"] / 2
    assert route == "fuse" or second["cache hits"] > first["cache hits"]
