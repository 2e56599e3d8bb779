import json

import pytest
import torch

from torch_meta_patches import measure
from torch_meta_patches._cli.job import Job
from torch_meta_patches._cli.main import main
from torch_meta_patches._cli.model.assembly import build
from torch_meta_patches._cli.plot import draw

LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16",
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "vocab_size": 1000,
}  # fmt: skip
LOOPED_EXPERTS = LLAMA | {
    "model_type": "mixtral",
    "architectures": None,
    "num_key_value_heads": 4,
    "experts_implementation": "eager",
}
MATRICES = 2 * (4 * 64 * 64 + 3 * 64 * 128) + 64 * 1000
PARAMETERS = MATRICES + 64 * 1000 + 5 * 64


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return path


@pytest.fixture
def facts(capsys):
    def run(*args):
        assert main([*map(str, args), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_inference(facts, config):
    found = facts(config.parent, "--batch", 2, "--tokens", 16)
    assert (found["parameters"], found["dtype"]) == (PARAMETERS, "bfloat16")
    rotary = 2 * 16 * 8
    assert 0 <= found["flops"] - (2 * 32 * MATRICES + 2 * 4 * 32 * 16 * 64) <= rotary
    assert found["modules"]["lm_head"]["flops"] == 2 * 32 * 64_000
    assert found["assumptions"] == []


@pytest.mark.slow
def test_training(facts, config):
    options = config, "--mode", "train", "--batch", 8, "--dtype", "fp32", "--autocast"
    plain, recomputed = facts(*options), facts(*options, "--checkpointing")
    assert plain["at_peak"]["optimizer"] == 8 * PARAMETERS
    assert recomputed["peak_bytes"] < plain["peak_bytes"]
    assert recomputed["flops"] > plain["flops"]


def test_generation_uses_a_cache(facts, config):
    once, more = (facts(config, "--mode", "generate", "--new-tokens", n) for n in (1, 3))
    assert once["flops"] < more["flops"] < 1.05 * once["flops"]


def test_assumptions_are_stated(facts, config):
    config.write_text(json.dumps(LOOPED_EXPERTS))
    assert "expert routing" in facts(config)["assumptions"][0]


@pytest.mark.slow
def test_fit_finds_the_largest_batch(facts, config):
    best = facts(config, "--fit", "100MiB")
    one_more = facts(config, "--batch", best["batch"] + 1)
    assert best["peak_bytes"] <= 100 * 2**20 < one_more["peak_bytes"]


@pytest.mark.slow
def test_table_and_plot(config, tmp_path, capsys):
    assert main([str(config), "--plot", str(tmp_path / "memory.svg")]) == 0
    assert "peak memory" in capsys.readouterr().out
    assert "activations" in (tmp_path / "memory.svg").read_text()


def test_the_plot_shows_a_peak_that_lasts_one_op_of_many():
    with measure(torch.nn.Identity()) as cost:
        small = torch.empty(1, device="meta")
        for _ in range(3000):
            small.t()
        torch.empty(2**28, device="meta")
    (axes,) = draw(cost, "").axes
    at_peak = [x for x, y in axes.collections[-1].get_paths()[0].vertices if y >= 1]
    assert max(at_peak) - min(at_peak) >= len(cost.timeline) / 300


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(facts, config, encoding):
    config.write_bytes(json.dumps(LLAMA, indent=2).replace("\n", "\r\n").encode(encoding))
    assert facts(config)["parameters"] == PARAMETERS


def test_a_config_cannot_ask_for_a_remote_kernel():
    model = build(LLAMA | {"attn_implementation": "someone/kernel"}, Job(), [])
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, [], "no such file"),
        ('{"model_type": ', [], "not valid JSON"),
        ("[]", [], "JSON object"),
        ("{}", [], "model_type"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "x.Y"}}, [], "remote code"),
        ({"architectures": ["NovelForCausalLM"]}, [], "unknown architecture 'NovelForCausalLM'"),
        ({"num_hidden_layers": 10**9}, [], "num_hidden_layers is 1000000000"),
        ({"hidden_size": -4}, [], "hidden_size is -4"),
        ({"hidden_size": "wide"}, [], "hidden_size"),
        ({}, ["--batch", "0"], "--batch"),
        ({}, ["--tokens", str(10**12)], "--tokens"),
        ({}, ["--fit", "lots"], "80GiB"),
        ({}, ["--fit", "1KiB"], "a batch of 1 needs"),
        ({}, ["--fit", "1GiB", "--batch", "2"], "--fit searches for --batch"),
        ({}, ["--search", "gpus"], "--search needs --fit"),
        ('{"model_type": "llama", "head_dim": 8, "head_dim": 16}', [], "head_dim twice"),
        ({"hidden_size": 0}, [], "hidden_size"),
        ({"vocab_size": 0}, [], "vocab_size"),
        ({"intermediate_size": -1}, [], "-1"),
        ({}, ["--checkpointing"], "--mode train"),
        (LOOPED_EXPERTS, ["--strict"], "not known on the meta device"),
    ],
)
def test_mistakes_get_one_line(config, capsys, content, options, cause):
    if content is None:
        config.unlink()
    else:
        config.write_text(content if isinstance(content, str) else json.dumps(LLAMA | content))
    assert main([str(config), *options]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert cause in output.err


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "t5", "vit", "resnet", "wav2vec2"])
def test_other_kinds_of_input_train(facts, config, model_type):
    config.write_text(json.dumps({"model_type": model_type}))
    found = facts(config, "--mode", "train", "--tokens", 64, "--batch", 2)
    assert found["flops"] > 0 and found["at_peak"]["optimizer"] > 0


@pytest.mark.slow
def test_a_legacy_parameter_ends_up_on_meta():
    model = build({"model_type": "wav2vec2", "num_hidden_layers": 1}, Job(), [])
    assert model.masked_spec_embed.is_meta


@pytest.mark.pretrained
def test_a_hub_name(facts):
    assert facts("openai-community/gpt2")["parameters"] == 124_439_808
