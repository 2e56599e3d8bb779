import json
import subprocess
import sys
import threading

import pytest
import torch
from helpers import assert_draws_as_eager, fused_count, our_nodes, reasons, rewritten
from torch._functorch import partitioners
from torch._inductor import compile_fx
from torch._inductor.codegen.cpp import CppOverrides

import inductor_random_fusion as fusion
from inductor_random_fusion._shared.patching import MissingHookError


def patched_names():
    return (
        compile_fx.compile_fx,
        partitioners.choose_saved_values_set,
        torch.fx.Node.is_impure,
        dict(vars(CppOverrides)),
        torch._inductor.config.joint_custom_pre_pass,
        torch._functorch.config.graphsafe_rng_functionalization,
    )


def draw():
    return torch.rand(5)


def test_public_names():
    assert fusion.__all__ == ["disable", "enable", "is_enabled", "replace_random_passes", "report"]


def test_importing_loads_no_torch():
    code = "import sys, inductor_random_fusion; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_bad_options_list_the_valid_ones():
    with pytest.raises(ValueError, match="'eager', 'portable'"):
        fusion.enable(stream="fast")
    with pytest.raises(TypeError, match="stream"):
        fusion.enable(seed=1)
    assert not fusion.is_enabled()


def test_enabling_nests():
    with fusion.enable(stream="portable"):
        with fusion.enable():
            assert not our_nodes(rewritten(draw), "draw")
        assert our_nodes(rewritten(draw), "draw")
    assert not fusion.is_enabled()


def test_a_missing_hook_leaves_nothing_applied(monkeypatch):
    before = compile_fx.compile_fx
    monkeypatch.delattr(partitioners, "choose_saved_values_set")
    with pytest.raises(MissingHookError, match="choose_saved_values_set"):
        fusion.enable()
    assert compile_fx.compile_fx is before and not fusion.is_enabled()


@pytest.mark.slow
def test_pytorch_is_left_as_it_was():
    torch.compile(draw)()
    before = patched_names()
    with fusion.enable(stream="portable"):
        torch.compile(lambda: draw())()
    assert fused_count() == 1
    assert patched_names() == before


def test_the_users_pass_runs_first_also_in_another_thread():
    seen = []
    options = {"joint_custom_pre_pass": lambda graph: seen.extend(n.target for n in graph.nodes)}
    with fusion.enable():
        compiled = torch.compile(draw, options=options)
        thread = threading.Thread(target=compiled)
        thread.start()
        thread.join()
    assert torch.ops.aten.rand.default in seen
    assert "sequential" in reasons()
    assert_draws_as_eager(compiled, draw)


IN_NEW_PROCESS = """
import json, sys, torch, inductor_random_fusion as fusion
from torch._dynamo.utils import counters

def step(x):
    return torch.nn.functional.dropout(x, 0.5)

for stream in sys.argv[1:]:
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    x = torch.ones(4096, requires_grad=True)
    with fusion.enable(stream=stream):
        torch.compile(step)(x).sum().backward()
    print(json.dumps([counters["aot_autograd"]["autograd_cache_hit"], x.grad[:64].tolist()]))
"""


@pytest.mark.slow
def test_caches_serve_a_new_process_and_keep_the_streams_apart():
    def run(*streams):
        command = [sys.executable, "-c", IN_NEW_PROCESS, *streams]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    (_, eager), (_, portable) = run("eager", "portable")
    assert run("portable", "eager") == [[1, portable], [1, eager]]
    torch.manual_seed(0)
    assert eager == torch.nn.functional.dropout(torch.ones(4096), 0.5)[:64].tolist() != portable
