"""Tiny, randomly initialised models of popular architectures, and random batches for them."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import transformers

ROWS, TOKENS, VOCABULARY, CLASSES, PIXELS = 3, 12, 99, 5, 32
# The sine of a timestep times a frequency magnifies a rounding error by that timestep.
TIMESTEPS = 20


class Architecture(NamedTuple):
    family: str
    build: Callable
    batch: Callable
    """Gives new inputs, with the "labels" for training among them."""


def library(name):
    """Only a machine with a GPU may lack one of the test requirements."""
    return pytest.importorskip(name) if torch.cuda.is_available() else importlib.import_module(name)


def words(length=TOKENS):
    return torch.randint(3, VOCABULARY, (ROWS, length))


def padded_mask(length=TOKENS):
    """The first row is full, and each of the others is short by a random amount."""
    lengths = torch.randint(length // 2, length, (ROWS, 1))
    lengths[0] = length
    return (torch.arange(length) < lengths).long()


def text():
    ids, mask = words(), padded_mask()
    labels = ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def classified_text():
    return text() | {"labels": torch.randint(CLASSES, (ROWS,))}


def decoder_text():
    ids, mask = words(7), padded_mask(7)
    labels = words(7).masked_fill(mask == 0, -100)
    return {"decoder_input_ids": ids * mask, "decoder_attention_mask": mask, "labels": labels}


def text_pairs():
    return text() | decoder_text()


def images():
    pixels = torch.randn(ROWS, 3, PIXELS, PIXELS)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (ROWS,))}


def captioned_images():
    return text() | images() | {"labels": None, "return_loss": True}


def waveforms():
    samples = torch.randn(ROWS, 400)
    return {"input_values": samples, "attention_mask": padded_mask(400), "labels": words(4)}


def transcribed_spectrograms():
    return {"input_features": torch.randn(ROWS, 8, 32)} | decoder_text()


def classified_spectrograms():
    return {"input_values": torch.randn(ROWS, 36, 26), "labels": torch.randint(CLASSES, (ROWS,))}


def prompted_latents():
    return {
        "sample": torch.randn(ROWS, 4, 8, 8),
        "timestep": torch.randint(TIMESTEPS, (ROWS,)),
        "encoder_hidden_states": torch.randn(ROWS, TOKENS, 32),
        "encoder_attention_mask": padded_mask(),
        "labels": torch.randn(ROWS, 4, 8, 8),
    }


def classified_latents():
    return {
        "hidden_states": torch.randn(ROWS, 4, 8, 8),
        "timestep": torch.randint(TIMESTEPS, (ROWS,)),
        "class_labels": torch.randint(CLASSES, (ROWS,)),
        "labels": torch.randn(ROWS, 4, 8, 8),
    }


def from_transformers(family, class_name, batch, *settings, **more):
    def build():
        model_class = getattr(transformers, class_name)
        config = {key: value for part in (*settings, more) for key, value in part.items()}
        return model_class(model_class.config_class(**config))

    return Architecture(family, build, batch)


def from_diffusers(class_name, batch, **config):
    def build():
        return getattr(library("diffusers"), class_name)(**config)

    return Architecture("diffusion", build, batch)


WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2}
HEADS = LAYERS | {"num_attention_heads": 4}
BLOCKS = HEADS | {"intermediate_size": 64}
GROUPED = BLOCKS | {"num_key_value_heads": 2, "head_dim": 8}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = GROUPED | {"num_experts_per_tok": 2}
BART = {
    "d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64,
    "decoder_start_token_id": 1,
}  # fmt: skip
T5 = {
    "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4,
    "decoder_start_token_id": 0,
}  # fmt: skip
LABELS = {"num_labels": CLASSES}
PATCHES = {"image_size": PIXELS, "patch_size": 8}
STAGES = {"hidden_sizes": [16, 32], "depths": [2, 2]}


def decoder(prefix, *settings, family="decoder", head="ForCausalLM", **more):
    return from_transformers(family, prefix + head, text, WORDS, *settings, **more)


def encoder(class_name, batch, *settings, **more):
    return from_transformers("encoder", class_name, batch, WORDS, LABELS, *settings, **more)


def encoder_decoder(class_name, *settings, **more):
    return from_transformers("encoder-decoder", class_name, text_pairs, WORDS, *settings, **more)


def vision(prefix, *settings, **more):
    class_name = prefix + "ForImageClassification"
    return from_transformers("vision", class_name, images, LABELS, *settings, **more)


TRANSFORMERS = {
    "llama": decoder("Llama", GROUPED),
    "mistral": decoder("Mistral", GROUPED, sliding_window=8),
    "qwen2": decoder("Qwen2", GROUPED),
    "qwen3": decoder("Qwen3", GROUPED),
    "gemma2": decoder("Gemma2", GROUPED, SLIDING),
    "gemma3": decoder("Gemma3", GROUPED, SLIDING),
    "phi3": decoder("Phi3", BLOCKS),
    "olmo2": decoder("Olmo2", GROUPED),
    "gpt2": decoder("GPT2", head="LMHeadModel", n_embd=32, n_layer=2, n_head=4),
    "gpt_neox": decoder("GPTNeoX", BLOCKS),
    "opt": decoder("OPT", HEADS, ffn_dim=64),
    "falcon": decoder("Falcon", HEADS),
    "bloom": decoder("Bloom", hidden_size=32, n_layer=2, n_head=4),
    "bert": encoder("BertForMaskedLM", text, BLOCKS),
    "roberta": encoder("RobertaForSequenceClassification", classified_text, BLOCKS),
    "distilbert": encoder(
        "DistilBertForSequenceClassification", classified_text,
        dim=32, n_layers=2, n_heads=4, hidden_dim=64,
    ),
    "albert": encoder("AlbertForMaskedLM", text, BLOCKS, embedding_size=16),
    "electra": encoder("ElectraForMaskedLM", text, BLOCKS, embedding_size=16),
    "deberta_v2": encoder(
        "DebertaV2ForMaskedLM", text, BLOCKS,
        relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"],
    ),
    "modernbert": encoder(
        "ModernBertForMaskedLM", text, BLOCKS, local_attention=8, cls_token_id=1, sep_token_id=2
    ),
    "t5": encoder_decoder("T5ForConditionalGeneration", T5),
    "bart": encoder_decoder("BartForConditionalGeneration", BART),
    "marian": encoder_decoder("MarianMTModel", BART),
    "mixtral": decoder("Mixtral", ROUTED, family="experts", num_local_experts=4),
    "qwen3_moe": decoder(
        "Qwen3Moe", ROUTED, family="experts", num_experts=4, moe_intermediate_size=16
    ),
    "mamba": decoder("Mamba", LAYERS, family="state-space", state_size=4),
    "mamba2": decoder(
        "Mamba2", LAYERS, family="state-space",
        state_size=4, num_heads=4, head_dim=16, n_groups=1, chunk_size=8,
    ),
    "vit": vision("ViT", BLOCKS, PATCHES),
    "dinov2": vision("Dinov2", HEADS, PATCHES),
    "swin": vision(
        "Swin", image_size=PIXELS, embed_dim=16, depths=[2, 2], num_heads=[2, 4], window_size=4
    ),
    "convnext": vision("ConvNext", STAGES, num_stages=2),
    "resnet": vision("ResNet", STAGES, embedding_size=8, layer_type="basic"),
    "clip": from_transformers(
        "vision and text", "CLIPModel", captioned_images,
        text_config=BLOCKS | WORDS, vision_config=BLOCKS | PATCHES, projection_dim=16,
    ),
    "whisper": from_transformers(
        "audio", "WhisperForConditionalGeneration", transcribed_spectrograms, WORDS, BART,
        num_mel_bins=8, max_source_positions=16,
    ),
    "wav2vec2": from_transformers(
        "audio", "Wav2Vec2ForCTC", waveforms, WORDS, BLOCKS,
        conv_dim=[16, 16], conv_kernel=[10, 3], conv_stride=[5, 2],
        num_conv_pos_embeddings=8, num_conv_pos_embedding_groups=2,
    ),
    "ast": from_transformers(
        "audio", "ASTForAudioClassification", classified_spectrograms, LABELS, BLOCKS,
        max_length=36, num_mel_bins=26,
    ),
}  # fmt: skip
DIFFUSERS = {
    "unet": from_diffusers(
        "UNet2DConditionModel", prompted_latents,
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32, attention_head_dim=2,
    ),
    "dit": from_diffusers(
        "DiTTransformer2DModel", classified_latents,
        sample_size=8, num_layers=2, num_attention_heads=4, attention_head_dim=8,
        num_embeds_ada_norm=CLASSES,
    ),
}  # fmt: skip
ARCHITECTURES = TRANSFORMERS | DIFFUSERS


def tiny_model(name, device="cpu"):
    """Biases and scales start as zeros and ones, which would hide their loss, so they get noise."""
    model = ARCHITECTURES[name].build()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.to(device).eval()


def batch_for(name, device="cpu", training=False):
    batch = ARCHITECTURES[name].batch()
    labels = batch.pop("labels")
    if training and labels is not None:
        batch["labels"] = labels
    return {key: x.to(device) if torch.is_tensor(x) else x for key, x in batch.items()}
