import pytest
from command import answer
from predict_memory import commands_peak, recorded_commands
from small_configs import (
    ELSEWHERE,
    HIDDEN,
    IN_BLOCKS,
    LAYERS,
    LLAMA,
    MATRICES,
    MIXTRAL,
    ROTARY_BYTES,
    has_note,
    refusal,
)

TRAIN = "--mode", "train", "--tokens", "16"
RECORDED = recorded_commands("seen") | recorded_commands("held_out")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED)
def test_peaks_are_within_five_percent_of_a_real_gpu(attention_as_recorded, name):
    assert commands_peak(RECORDED[name]) == pytest.approx(RECORDED[name]["peak_bytes"], rel=0.05)


def block_flops(facts):
    return facts["modules"]["model.layers"]["flops"]


def test_fsdp_shards_the_state_but_not_the_work():
    whole, rank = answer(LLAMA, *TRAIN), answer(LLAMA, *TRAIN, "--fsdp", "4")
    assert (rank["flops"], rank["parameters"]) == (whole["flops"], whole["parameters"])
    assert rank["at_peak"]["optimizer"] == 2 * 2 * whole["parameters"] // 4
    assert {each["name"]: each["bytes"] for each in rank["communication"]} == {
        "all_gather": 2 * (whole["parameters"] + IN_BLOCKS + 2 * LAYERS * HIDDEN),
        "reduce_scatter": 2 * whole["parameters"],
    }


def test_tensor_parallelism_splits_the_blocks_and_the_cache():
    options = "--mode", "generate", "--new-tokens", "2", "--tokens", "16"
    whole, rank = answer(LLAMA, *options), answer(LLAMA, *options, "--tensor-parallel", "4")
    assert block_flops(rank) == block_flops(whole) // 4
    assert rank["kv_cache_bytes"] == whole["kv_cache_bytes"] // 4
    assert rank["at_peak"]["weights"] == 2 * (IN_BLOCKS // 4 + ELSEWHERE) + ROTARY_BYTES
    sums = {"name": "all_reduce", "ranks": 4, "calls": 4 * LAYERS}
    assert rank["communication"] == [sums | {"bytes": 2 * LAYERS * 17 * 2 * HIDDEN}]


def test_a_search_measures_each_step_from_the_same_state():
    options = "--fsdp", "2", "--tokens", "4"
    direct = answer(LLAMA, *options, "--batch", "3")
    found = answer(LLAMA, *options, "--fit", f"{direct['peak_bytes']}B")
    assert (found["batch"], found["peak_bytes"]) == (3, direct["peak_bytes"])
    assert found["communication"] == direct["communication"]


def test_both_together():
    split = answer(LLAMA, *TRAIN, "--tensor-parallel", "2")
    both = answer(LLAMA, *TRAIN, "--tensor-parallel", "2", "--fsdp", "4")
    assert (both["gpus"], both["flops"]) == (8, split["flops"])
    assert both["at_peak"]["optimizer"] == split["at_peak"]["optimizer"] // 4


@pytest.mark.parametrize("extra", [[], ["--fsdp", "2"], ["--quantize", "fp8", "--lora", "2"]])
def test_experts_are_split(extra):
    options = *TRAIN, "--depth", "5", *extra
    whole, rank = answer(MIXTRAL, *options), answer(MIXTRAL, *options, "--tensor-parallel", "2")
    before, after = (facts["modules"]["model.layers.1.mlp.experts"] for facts in (whole, rank))
    assert after["flops"] == before["flops"] // 2 > 0


def test_a_model_without_a_plan_has_its_weights_split():
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 48, "vocab_size": 100}
    whole, rank = answer(config), answer(config, "--tensor-parallel", "2")
    assert whole["at_peak"]["weights"] - rank["at_peak"]["weights"] == 4 * (12 * 48 + 9) * 48 // 2
    assert has_note(rank, "no tensor-parallel plan")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (LLAMA | {"num_key_value_heads": 2}, "num_key_value_heads of 2"),
        (LLAMA | {"intermediate_size": 510}, "510 inputs of down_proj"),
        (MIXTRAL | {"intermediate_size": 510}, "inner width of 510"),
    ],
)
def test_what_is_split_must_divide(config, cause):
    assert cause in refusal(config, "--tensor-parallel", "4")


@pytest.mark.parametrize("model_type", ["granitemoe_swa", "falcon"])
def test_attention_sinks_and_writes_in_place_can_be_split(model_type):
    config = LLAMA | {"model_type": model_type, "num_hidden_layers": 1}
    assert answer(config, *TRAIN, "--tensor-parallel", "2")["communication"]


def test_a_plan_that_leaves_the_cache_whole_says_so():
    config = LLAMA | {"model_type": "phi3", "pad_token_id": 0}
    assert has_note(answer(config, "--tensor-parallel", "2"), "qkv_proj, so the activations and")


def test_an_encoder_decoder_generates_under_fsdp():
    config = {"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0}
    options = "--mode", "generate", "--new-tokens", "2"
    assert answer(config, *options, "--fsdp", "2")["flops"] == answer(config, *options)["flops"]


def test_lora_trains_only_fp32_adapters():
    facts = answer(LLAMA, *TRAIN, "--lora", "8")
    adapters = sum(8 * (outputs + inputs) for outputs, inputs in MATRICES)
    assert facts["trainable_parameters"] == adapters
    assert facts["at_peak"]["optimizer"] == 2 * 4 * adapters
    assert facts["at_peak"]["weights"] == 2 * (IN_BLOCKS + ELSEWHERE) + 4 * adapters + ROTARY_BYTES
