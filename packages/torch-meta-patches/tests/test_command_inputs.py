"""What the command gives each kind of model."""

import pytest
import sweep
import torch
import transformers
from command import answer
from small_configs import LLAMA, LLAVA, VISION, has_note, refusal

from torch_meta_patches import measure

TOWER = VISION | {"num_attention_heads": 4, "image_size": 56, "patch_size": 14}
TEXT = {key: value for key, value in LLAMA.items() if key != "model_type"}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
# With the tokens that one image adds to a row, its separator included.
VISION_LANGUAGE = {
    "stacked": (LLAVA, 1 + 16),
    "patches on a grid": (
        {
            "model_type": "qwen2_vl",
            "text_config": TEXT | {"rope_parameters": ROPE},
            "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 256, "num_heads": 2},
        },
        1 + (448 // 14 // 2) ** 2,
    ),
    "several in a row": (
        {
            "model_type": "idefics3",
            "text_config": LLAMA | {"pad_token_id": 0},
            "vision_config": TOWER,
        },
        1 + 4,
    ),
    "tiles from the processor": (
        LLAVA | {"model_type": "llava_next", "image_grid_pinpoints": [[56, 56]]},
        1 + 16 + 4 * 5,
    ),
}
# Each task, and each way of making up inputs.
SLICE = """
    olmoe xmod perceiver pegasus blip-2 idefics kosmos-2 pix2struct convnext dia sew-d
    parakeet_ctc speech-encoder-decoder audio-spectrogram-transformer
"""
UNET = {
    "_class_name": "UNet2DConditionModel", "sample_size": 16, "block_out_channels": [32, 64],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "layers_per_block": 1,
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"], "cross_attention_dim": 48,
}  # fmt: skip
SDXL = UNET | {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 80,
}
FLUX = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", SLICE.split())
def test_a_slice_of_the_sweep(model_type):
    name = next(name for _, each, name in sweep.models() if each == model_type)
    assert sweep.outcome(model_type, name) == sweep.RAN


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "tokens"), [("clip", 77), ("whisper", 448)])
def test_the_default_length_is_within_the_models_limit(model_type, tokens):
    facts = answer({"model_type": model_type}, "--mode", "train")
    assert (facts["tokens"], facts["notes"]) == (tokens, [])


def test_the_default_prompt_leaves_room_for_what_is_generated():
    facts = answer(
        LLAMA | {"max_position_embeddings": 64}, "--mode", "generate", "--new-tokens", "2"
    )
    assert (facts["tokens"], facts["notes"]) == (62, [])


@pytest.mark.parametrize("name", VISION_LANGUAGE)
def test_images(name):
    config, added = VISION_LANGUAGE[name]
    with_images = answer(config, "--images", "2", "--batch", "2", "--tokens", "5")
    as_long = answer(config, "--batch", "2", "--tokens", str(5 + 2 * added))
    assert with_images["modules"]["lm_head"]["flops"] == as_long["modules"]["lm_head"]["flops"]
    assert with_images["flops"] > as_long["flops"]
    assert has_note(as_long, "--images adds images")


def test_images_cost_what_they_do_on_the_cpu():
    config = transformers.AutoConfig.for_model(**LLAVA)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad(), measure(model) as cost:
        model(torch.tensor([[5] + [999] * 16 + [5] * 3]), torch.ones(1, 3, 56, 56))
    assert answer(LLAVA, "--images", "1", "--tokens", "3")["flops"] == cost.flops


def test_a_vision_model_gets_images_of_the_size_that_is_asked_for():
    facts = answer({"model_type": "vit", "num_hidden_layers": 1}, "--image-size", "384")
    assert facts["modules"]["embeddings"]["flops"] == 2 * 3 * 384 * 384 * 768


def test_an_image_that_is_resized_for_the_model_gets_a_note():
    assert has_note(answer(LLAVA, "--images", "1", "--image-size", "112"), "112 only resized")


def test_a_tower_that_is_not_run_has_no_optimizer_state():
    text, both = (answer(LLAVA, "--mode", "train", *extra) for extra in ([], ["--images", "1"]))
    states = [
        facts["modules"]["model.vision_tower"]["at_peak"]["optimizer"] for facts in (text, both)
    ]
    assert states[0] == 0 < states[1]


def test_a_unet_costs_what_it_does_on_the_cpu():
    import diffusers

    model = diffusers.UNet2DConditionModel.from_config(SDXL)
    added = {"text_embeds": torch.ones(2, 32), "time_ids": torch.ones(2, 6)}
    with torch.no_grad(), measure(model) as cost:
        model(
            torch.ones(2, 4, 16, 16), torch.ones(2), torch.ones(2, 77, 48), added_cond_kwargs=added
        )
    assert answer(SDXL, "--batch", "2")["flops"] == cost.flops


def test_a_diffusion_transformer_has_a_token_for_each_patch():
    facts = answer(FLUX, "--image-size", "512", "--tokens", "10")
    assert facts["modules"]["x_embedder"]["flops"] == 2 * 32 * 32 * 64 * 3072
    assert facts["modules"]["context_embedder"]["flops"] == 2 * 10 * 4096 * 3072


@pytest.mark.parametrize(
    "name", ["SD3Transformer2DModel", "PixArtTransformer2DModel", "WanTransformer3DModel"]
)
def test_diffusion_transformers_train_with_lora_under_fsdp(name):
    options = "--mode", "train", "--lora", "2", "--fsdp", "2", "--checkpointing"
    facts = answer({"_class_name": name, "num_layers": 2}, *options)
    assert facts["at_peak"]["optimizer"] >= 2 * 4 * facts["trainable_parameters"] // 2 > 0


def test_an_input_that_cannot_be_made_up_is_named_with_the_python_to_use():
    message = refusal({"model_type": "patchtst"})
    assert "'past_values'" in message
    assert "measure(model) as cost: model(past_values=" in message


@pytest.mark.parametrize(
    ("config", "option", "cause"),
    [
        (LLAMA, "--images", "takes no pixel_values"),
        (LLAMA, "--image-size", "needs a model of images"),
        (LLAMA, "--frames", "video models"),
        (UNET, "--frames", "video models"),
        (UNET, "--images", "use --batch"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(config, option, cause):
    assert cause in refusal(config, option, "2")
