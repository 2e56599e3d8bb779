"""Small transformers models on meta, against real runs on the CPU."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from torch_meta_patches import enable, measure, report

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::torch_meta_patches.AssumedValueWarning")

ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = ENCODER | {"vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
VISION = ENCODER | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"vocab_size": 128, "d_model": 32, "decoder_start_token_id": 0, "pad_token_id": 0}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
CONFIGS = {
    "LlamaForCausalLM": DECODER,
    "Qwen3ForCausalLM": DECODER | {"head_dim": 8},
    "Gemma2ForCausalLM": DECODER | {"head_dim": 8, "sliding_window": 4},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 128},
    "MixtralForCausalLM": DECODER,
    "DeepseekV3ForCausalLM": TEXT | {
        "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 16,
        "moe_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16,
    },
    "MambaForCausalLM": {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 128},
    "BertForMaskedLM": TEXT,
    "DebertaV2Model": TEXT,
    "LongformerModel": TEXT | {"attention_window": 4},
    "T5ForConditionalGeneration": SEQ2SEQ | {"d_ff": 64, "num_layers": 2, "d_kv": 8},
    "BartForConditionalGeneration": SEQ2SEQ | {"encoder_layers": 1, "decoder_layers": 1},
    "LlavaForConditionalGeneration": {
        "text_config": DECODER | {"model_type": "llama"}, "image_token_index": 99,
        "vision_config": VISION | {"model_type": "clip_vision_model"},
    },
    "Qwen2VLForConditionalGeneration": {
        "text_config": DECODER | {"rope_parameters": ROPE}, "image_token_id": 99,
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
    },
    "ViTModel": VISION,
    "ResNetModel": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
}  # fmt: skip
QUICK = ("LlamaForCausalLM", "MixtralForCausalLM")


def build(name, **extra):
    model_class = getattr(transformers, name)
    config = model_class.config_class(**copy.deepcopy(CONFIGS.get(name, {}) | extra))
    return model_class._from_config(config).eval()


def inputs_for(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    tokens, mask = torch.arange(24).view(2, 12) + 5, torch.ones(2, 12, dtype=torch.long)
    mask[1, -3:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[:, :4]
    elif hasattr(model.config, "vision_config"):
        tokens[:, 2:6] = 99
        inputs["pixel_values"] = torch.randn(2, 3, 16, 16)
        if model.config.model_type == "qwen2_vl":
            inputs["pixel_values"] = torch.randn(32, 1176)
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2)
            inputs["mm_token_type_ids"] = (tokens == 99).int()
    return inputs


def on(device, inputs):
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def module_outputs(model, device, autocast):
    seen, model = [], copy.deepcopy(model).to(device)
    model.tie_weights()  # Moving to meta unties them.
    for name, module in model.named_modules():

        def note(_module, _args, output, name=name):
            seen.append(
                (name, [(t.shape, t.dtype) for t in tree_leaves(output) if torch.is_tensor(t)])
            )

        module.register_forward_hook(note)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        output = model(**on(device, inputs_for(model)))
    output[0].float().sum().backward()
    return seen, {name: p.grad.dtype for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in CONFIGS]
)
def test_every_module_matches_the_cpu(name, autocast):
    model = build(name)
    expected = module_outputs(model, "cpu", autocast)
    with enable(like="cpu", strict=True):
        assert module_outputs(model, "meta", autocast) == expected


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"cache_implementation": "static"}])
def test_generate(patched, options):
    model = build("LlamaForCausalLM").to("meta")
    output = model.generate(**on("meta", inputs_for(model)), max_new_tokens=3, **options)
    assert output.shape == (2, 15)
    assert any("spread evenly" in entry.detail for entry in report().applied)


def test_looped_and_grouped_experts_cost_what_they_do_on_the_cpu():
    flops = set()
    for device, experts in [("cpu", "eager"), ("meta", "eager"), ("meta", "grouped_mm")]:
        model = build("MixtralForCausalLM", experts_implementation=experts).to(device)
        with measure(model) as cost:
            model(**on(device, inputs_for(model)))
        flops.add(cost.flops)
    assert len(flops) == 1


@pytest.mark.slow
def test_an_assumed_expert_can_name_a_module(patched):
    sparse = {
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
        "num_decoder_layers": 2,
    }
    settings = CONFIGS["T5ForConditionalGeneration"] | sparse
    model = build("SwitchTransformersForConditionalGeneration", **settings).to("meta")
    assert model(**on("meta", inputs_for(model))).logits.shape == (2, 4, 128)
