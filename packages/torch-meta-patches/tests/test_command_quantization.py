import math

import pytest
import torch
from command import answer
from large_models import GPT_OSS_120B
from small_configs import (
    ELSEWHERE,
    HIDDEN,
    IN_BLOCKS,
    INNER,
    LAYERS,
    LLAMA,
    LLAVA,
    MATRICES,
    MIXTRAL,
    ROTARY_BYTES,
    VOCABULARY,
    has_note,
    refusal,
)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def compressed(ignore=("lm_head",), targets=("Linear",), **weights):
    groups = {"group_0": {"targets": targets, "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ignore}


def with_scheme(scheme, config=LLAMA, *options):
    return answer(config | {"quantization_config": scheme}, "--tokens", "8", *options)


def weights_of(facts, module):
    return facts["modules"][module]["at_peak"]["weights"]


# The bytes of the tensors that each format saves for a matrix of o outputs and i inputs.
DEFINITIONS = {
    # qweight and qzeros in int32, scales in fp16, g_idx in int32
    "gptq": (GPTQ, lambda o, i: 4 * (i // 8) * o + (i // 128) * (4 * (o // 8) + 2 * o) + 4 * i),
    "gptq by channel": (
        GPTQ | {"bits": 8, "group_size": -1},
        lambda o, i: 4 * (i // 4) * o + 4 * (o // 4) + 2 * o + 4 * i,
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"},
        lambda o, i: 4 * i * (o // 8) + (i // 64) * (4 * (o // 8) + 2 * o),
    ),
    # weight, absmax and quant_map; then nested_absmax and nested_quant_map
    "nf4": (NF4, lambda o, i: o * i // 2 + 4 * (o * i // 64) + 64),
    "nf4, double": (
        NF4 | {"bnb_4bit_use_double_quant": True},
        lambda o, i: o * i // 2 + o * i // 64 + 64 + 4 * (o * i // 64 // 256) + 1024,
    ),
    "int8": ({"load_in_8bit": True}, lambda o, i: o * i + 4 * o),
    "fp8": (FP8, lambda o, i: o * i + 4 * (o // 128) * (i // 128)),
    "fp8 by tensor": ({"quant_method": "fp8"}, lambda o, i: o * i + 4),
    "fp8 by row": ({"quant_method": "fbgemm_fp8"}, lambda o, i: o * i + 4 * o),
    "mxfp4": ({"quant_method": "mxfp4"}, lambda o, i: 17 * o * (i // 32)),
    "w4a16, asymmetric": (
        compressed(num_bits=4, strategy="group", group_size=32, symmetric=False, actorder="group"),
        lambda o, i: 4 * o * (i // 8) + (i // 32) * (2 * o + 4 * (o // 8)) + 4 * i,
    ),
    "w8a8": (compressed(num_bits=8, strategy="channel"), lambda o, i: o * i + 2 * o),
    "w4a8, not packed": (
        compressed(num_bits=4, strategy="channel") | {"format": "int-quantized"},
        lambda o, i: o * i + 2 * o,
    ),
    "not yet compressed": (compressed(num_bits=4) | {"format": "dense"}, lambda o, i: 2 * o * i),
    "dequantised": (FP8 | {"dequantize": True}, lambda o, i: 2 * o * i),
    "nvfp4": (
        compressed(num_bits=4, type="float", strategy="tensor_group", group_size=16),
        lambda o, i: o * i // 2 + o * (i // 16),
    ),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_sizes_are_those_of_the_formats_definition(name):
    scheme, size = DEFINITIONS[name]
    facts = with_scheme(scheme)
    expected = sum(size(*matrix) for matrix in MATRICES)
    assert facts["at_peak"]["weights"] == expected + 2 * ELSEWHERE + ROTARY_BYTES
    assert facts["parameters"] == IN_BLOCKS + ELSEWHERE


def test_fp8_has_the_size_of_transformers_own_layers():
    import transformers
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**MIXTRAL)
        model = transformers.AutoModelForCausalLM.from_config(config)
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config(), True)
    expected = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert with_scheme(FP8, MIXTRAL)["at_peak"]["weights"] == expected


@pytest.mark.slow
def test_gpt_oss_120b_fits_one_gpu():
    facts = answer(GPT_OSS_120B)
    in_experts = 36 * 128 * 3 * 2880 * 2880
    expected = in_experts * 17 // 32 + 2 * (facts["parameters"] - in_experts)
    assert facts["at_peak"]["weights"] == pytest.approx(expected, rel=1e-6)
    assert facts["peak_bytes"] < 80 * 2**30


@pytest.mark.parametrize(
    "scheme",
    [
        FP8 | {"modules_to_not_convert": ["model.layers.*.mlp"]},
        FP8 | {"ignored_layers": ["gate_proj", "up_proj", "mlp.down_proj"]},
        NF4 | {"llm_int8_skip_modules": ["mlp", "lm_head"]},
        GPTQ | {"dynamic": {r"-:.*\.mlp\..*": {}}},
        GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"], ["self_attn.o_proj"]]},
        compressed(["lm_head", "re:.*(gate|up|down)_proj$"], num_bits=8),
        compressed(["lm_head", "LlamaMLP"], num_bits=8),
        compressed([], ["re:.*self_attn.*"], num_bits=8),
    ],
)
def test_modules_that_are_left_out(scheme):
    facts = with_scheme(scheme, LLAMA, "--depth", "4")
    assert weights_of(facts, "model.layers.1.mlp") == 2 * 3 * HIDDEN * INNER
    assert weights_of(facts, "model.layers.1.self_attn") < 2 * 3 * HIDDEN * HIDDEN
    assert weights_of(facts, "lm_head") == 2 * HIDDEN * VOCABULARY
    assert not has_note(facts, "names no module")


def test_a_name_matches_only_whole_parts_and_is_reported_if_it_matches_nothing():
    facts = with_scheme(FP8 | {"modules_to_not_convert": ["gate"]})
    assert facts["at_peak"]["weights"] == with_scheme(FP8)["at_peak"]["weights"]
    assert has_note(facts, "names no module by gate")


@pytest.mark.parametrize(
    "scheme", [GPTQ | {"lm_head": True}, compressed([], num_bits=4, group_size=128)]
)
def test_the_head_can_be_quantised(scheme):
    assert weights_of(with_scheme(scheme), "lm_head") < 0.6 * HIDDEN * VOCABULARY


def test_names_may_be_those_of_the_checkpoint():
    scheme = FP8 | {"modules_to_not_convert": ["model.layers.0.block_sparse_moe"]}
    facts = with_scheme(scheme, MIXTRAL, "--depth", "5")
    first, second = (weights_of(facts, f"model.layers.{n}.mlp.experts") for n in (0, 1))
    assert first == 2 * 8 * 3 * HIDDEN * INNER
    assert second == 8 * 3 * (HIDDEN * INNER + 4 * 8)


def test_experts_in_fp4_beside_fp8():
    config = MIXTRAL | {"expert_dtype": "fp4"}
    facts = with_scheme(FP8 | {"scale_fmt": "ue8m0"}, config, "--depth", "5")
    assert weights_of(facts, "model.layers.0.mlp.experts") == 8 * 3 * HIDDEN * INNER * 17 // 32


def test_stacked_experts_are_found_under_any_name():
    config = LLAMA | {"model_type": "jetmoe", "kv_channels": 32}
    facts = with_scheme({"quant_method": "mxfp4"}, config, "--depth", "5")
    assert weights_of(facts, "model.layers.0.mlp.input_linear") == 8 * 2 * HIDDEN * INNER * 17 // 32


def test_the_share_that_is_quantised_is_stated():
    share = IN_BLOCKS / (IN_BLOCKS + ELSEWHERE)
    assert has_note(with_scheme(FP8), f"{share:.1%} of the parameters are quantised")


def test_what_a_model_keeps_in_fp32_is_left_out_as_by_transformers():
    facts = with_scheme(NF4, {"model_type": "t5", "num_layers": 1}, "--depth", "7")
    layer = "encoder.block.0.layer.1.DenseReluDense"
    assert weights_of(facts, f"{layer}.wi") < weights_of(facts, f"{layer}.wo") == 2 * 512 * 2048


def test_a_nested_config_quantises_its_own_part():
    plain = answer(LLAVA, "--tokens", "8")
    nested = answer(LLAVA | {"text_config": LLAMA | {"quantization_config": FP8}}, "--tokens", "8")
    assert weights_of(nested, "model.vision_tower") == weights_of(plain, "model.vision_tower")
    scales = sum(4 * math.prod(matrix) // 128**2 for matrix in MATRICES)
    assert plain["at_peak"]["weights"] - nested["at_peak"]["weights"] == IN_BLOCKS - scales


def test_compression_config_and_the_flag_agree_with_the_config():
    scheme = compressed(num_bits=4, strategy="group", group_size=128)
    sizes = {
        facts["at_peak"]["weights"]
        for facts in (
            with_scheme(scheme),
            answer(LLAMA | {"compression_config": scheme}),
            answer(LLAMA, "--quantize", "w4a16"),
            with_scheme(FP8, LLAMA, "--quantize", "w4a16"),
        )
    }
    assert len(sizes) == 1


def test_an_unknown_scheme_is_named_and_can_be_ignored():
    config = LLAMA | {"quantization_config": {"quant_method": "hqq"}}
    assert "'hqq'" in (message := refusal(config)) and "--quantize none" in message
    assert answer(config, "--quantize", "none") == answer(LLAMA)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        (GPTQ | {"bits": "4"}, "bits is '4'"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (NF4 | {"bnb_4bit_use_double_quant": "false"}, "true or false"),
        (FP8 | {"modules_to_not_convert": "lm_head"}, "a list of names"),
        (compressed(["re:("], num_bits=8), "pattern 're:(' is invalid"),
        (compressed(num_bits=8) | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
    ],
)
def test_a_bad_scheme_is_refused(scheme, cause):
    assert cause in refusal(LLAMA | {"quantization_config": scheme})


def test_a_product_unpacks_one_matrix():
    plain, packed = (
        answer(LLAMA, "--tokens", "1"),
        answer(LLAMA, "--tokens", "1", "--quantize", "awq"),
    )
    assert packed["flops"] == plain["flops"]
    assert packed["at_peak"]["activations"] == pytest.approx(2 * HIDDEN * INNER, rel=0.03)


@pytest.mark.parametrize("options", [[], ["--dtype", "fp32", "--autocast"]])
def test_qlora_keeps_no_unpacked_weights_for_the_backward_pass(options):
    options = [*options, "--mode", "train", "--tokens", "4", "--lora", "1", "--optimizer", "none"]
    deep = LLAMA | {"num_hidden_layers": 4 * LAYERS, "vocab_size": 8}
    facts = answer(deep, *options, "--quantize", "bnb-4bit")
    assert facts["at_peak"]["activations"] < 2 * IN_BLOCKS


def test_packed_weights_are_what_is_sharded_and_split():
    whole = answer(LLAMA, "--quantize", "fp8", "--depth", "3")
    sharded = answer(LLAMA, "--quantize", "fp8", "--fsdp", "2")
    assert sharded["communication"][0]["bytes"] == whole["at_peak"]["weights"] - ROTARY_BYTES
    split = answer(LLAMA, "--quantize", "mxfp4", "--tensor-parallel", "2")
    assert split["at_peak"]["weights"] == IN_BLOCKS * 17 // 64 + 2 * ELSEWHERE + ROTARY_BYTES


def test_quantised_weights_are_not_trained():
    assert "--lora" in refusal(LLAMA, "--mode", "train", "--quantize", "fp8")
    facts = with_scheme(FP8, LLAMA, "--mode", "train")
    assert facts["quantization"] is None and has_note(facts, "cannot be trained")
