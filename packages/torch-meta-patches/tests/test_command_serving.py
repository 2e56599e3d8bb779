"""Generation, and the searches of ``--fit``."""

import pytest
import torch
import transformers
from command import answer
from small_configs import HIDDEN, LAYERS, LLAMA, has_note, refusal

from torch_meta_patches import measure
from torch_meta_patches._cli.steps import generation

CACHE_BYTES_PER_TOKEN = LAYERS * 2 * (HIDDEN // 2) * 2
WHISPER = {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1}
HYBRID = LLAMA | {
    "model_type": "jamba",
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_experts": 1,
}
MODELS = {
    "full attention": LLAMA,
    "a window that fills": LLAMA | {"model_type": "mistral", "sliding_window": 20},
    "a full window": LLAMA | {"model_type": "mistral", "sliding_window": 4},
    "a recurrent state": {"model_type": "mamba", "num_hidden_layers": 1},
    "recurrent and attention layers": HYBRID,
    "encoder and decoder": {"model_type": "t5", "num_layers": 1},
    "a generate() of its own": WHISPER,
}


def generating(config, new_tokens, *options):
    return answer(config, "--mode", "generate", "--new-tokens", str(new_tokens), *options)


@pytest.mark.parametrize("name", MODELS)
def test_skipping_tokens_gives_what_running_them_does(monkeypatch, name):
    skipping = generating(MODELS[name], 24, "--tokens", "8")
    monkeypatch.setattr(generation, "MAX_TOKENS_RUN_IN_FULL", 24)
    running = generating(MODELS[name], 24, "--tokens", "8")
    assert has_note(skipping, "interpolated") and not has_note(running, "interpolated")
    assert skipping["flops"] == running["flops"]
    assert skipping["kv_cache_bytes"] == running["kv_cache_bytes"] > 0
    assert skipping["peak_bytes"] == pytest.approx(running["peak_bytes"], rel=1e-3)


def test_a_bend_that_the_config_does_not_show_is_found(monkeypatch):
    config = MODELS["a window that fills"] | {"sliding_window": 2000}
    expected = generating(config, 10_000)["flops"]
    monkeypatch.setattr(generation, "_window_ends", lambda *_: [])
    assert generating(config, 10_000)["flops"] == pytest.approx(expected, rel=2e-4)


def test_flops_are_those_of_a_real_generation():
    config = transformers.AutoConfig.for_model(**LLAMA)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with measure(model) as cost:
        model.generate(torch.full((1, 8), 5), max_new_tokens=30, eos_token_id=None)
    assert generating(LLAMA, 30, "--tokens", "8", "--like", "cpu")["flops"] == cost.flops


@pytest.mark.parametrize("extra", [{}, {"use_cache": False}])
def test_the_cache_of_ten_thousand_tokens(extra):
    facts = generating(LLAMA | extra, 10_000, "--batch", "3")
    assert facts["kv_cache_bytes"] == 3 * (512 + 9_999) * CACHE_BYTES_PER_TOKEN
    assert facts["at_peak"]["activations"] > facts["kv_cache_bytes"]
    assert has_note(facts, "6 of the 10000 tokens were measured")


def test_a_cache_that_the_model_does_not_return():
    config = LLAMA | {"model_type": "recurrent_gemma", "num_hidden_layers": 3}
    facts = generating(config, 2, "--tokens", "8")  # One layer in three attends.
    assert facts["kv_cache_bytes"] == pytest.approx(9 * CACHE_BYTES_PER_TOKEN // LAYERS, abs=32)


def test_a_model_without_a_cache_says_so():
    assert has_note(generating({"model_type": "openai-gpt", "n_layer": 1}, 1), "keeps nothing")


def test_a_config_does_not_change_the_search_for_tokens():
    plain = generating(LLAMA, 3, "--tokens", "8")
    extra = {"num_beams": 4, "prompt_lookup_num_tokens": 3, "max_time": 1e-6, "return_dict": False}
    facts = generating(LLAMA | extra, 3, "--tokens", "8")
    assert (facts["flops"], facts["peak_bytes"]) == (plain["flops"], plain["peak_bytes"])
    assert has_note(facts, "num_beams of 4")


def test_a_recurrent_layer_is_never_given_a_long_prompt():
    lengths = set()

    def note(module, args):
        if isinstance(module, torch.nn.Embedding):
            lengths.add(args[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        generating(HYBRID, 1000, "--tokens", "20")
    assert max(lengths) == 20


def test_whisper_generates_as_many_tokens_as_it_is_asked():
    few, more = generating(WHISPER, 2), generating(WHISPER, 12)
    assert more["kv_cache_bytes"] - few["kv_cache_bytes"] == 10 * 2 * 384 * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [["--mode", "generate", "--new-tokens", "2"], ["--attention", "eager"]]
)
def test_the_longest_context(options):
    options = *options, "--batch", "2"
    best = answer(LLAMA, *options, "--fit", "60MiB", "--search", "tokens")
    longer = answer(LLAMA, *options, "--tokens", str(best["tokens"] + 1))
    assert best["peak_bytes"] <= 60 * 2**20 < longer["peak_bytes"]
    assert not has_note(best, "tokens fit")


def test_the_longest_context_ends_with_the_models_positions():
    config = {"model_type": "roberta", "num_hidden_layers": 1, "max_position_embeddings": 1026}
    best = answer(config, "--fit", "80GiB", "--search", "tokens")
    assert best["tokens"] == 1024 and has_note(best, "no more positions")


@pytest.mark.slow
def test_the_fewest_gpus_for_training():
    config, options = LLAMA | {"num_hidden_layers": 8}, ("--mode", "train", "--tokens", "8")
    best = answer(config, *options, "--fit", "16MiB", "--search", "gpus")
    fewer = answer(config, *options, "--fsdp", str(best["fsdp"] - 1))
    assert best["gpus"] == best["fsdp"] > 2
    assert best["peak_bytes"] <= 16 * 2**20 < fewer["peak_bytes"]


def test_the_fewest_gpus_for_serving():
    two = answer(LLAMA, "--tokens", "8", "--tensor-parallel", "2")["peak_bytes"]

    def search(budget):
        return "--tokens", "8", "--fit", f"{budget}B", "--search", "gpus"

    assert answer(LLAMA, *search(two))["tensor_parallel"] == 2
    assert answer(LLAMA, *search(two - 1))["tensor_parallel"] == 4
    assert "--tensor-parallel 4, the most" in refusal(LLAMA, *search(1000))


def test_the_search_passes_over_a_number_of_gpus_that_divides_only_the_heads():
    heads = {"hidden_size": 192, "num_attention_heads": 12, "num_key_value_heads": 12}
    config = LLAMA | heads | {"num_hidden_layers": 1}
    four = answer(config, "--tokens", "8", "--tensor-parallel", "4")["peak_bytes"]
    assert answer(config, "--tokens", "8", "--fit", f"{four}B", "--search", "gpus")["gpus"] == 4


@pytest.mark.parametrize("search", ["batch", "tokens", "gpus"])
def test_notes_are_kept_when_nothing_fits(search):
    config = LLAMA | {"n_layer": 1, "num_hidden_layers": 1}
    message = refusal(config, "--mode", "train", "--fit", "1KiB", "--search", search)
    assert "nothing fits" in message and "ignored: n_layer" in message


def test_a_model_without_tokens_has_no_longest_context():
    config = {"model_type": "vit", "num_hidden_layers": 1}
    assert "takes no tokens" in refusal(config, "--fit", "1GiB", "--search", "tokens")
