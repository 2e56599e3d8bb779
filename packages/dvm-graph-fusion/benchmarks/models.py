"""The models that the suites run."""

import functools
from typing import Any

import torch
from harness import float_dtype

MODELS = ("Llama", "GPT-2", "BERT", "ViT", "ResNet")
CLASSES = 100


def build(
    name: str, task: str, device: str, head: bool = False
) -> tuple[torch.nn.Module, torch.Tensor]:
    """A model with random weights, and its input. Those for the CPU are smaller.

    With its ``head``, it predicts words or classes, and the large Llama is Llama 3.2 1B.
    """
    import transformers as hf

    large = device == "cuda"
    if name == "Llama":
        width, inner, layers, heads, groups = (
            (2048, 8192 if head else 5632, 16, 32, 8) if large else (576, 1536, 8, 9, 3)
        )
        config: Any = hf.LlamaConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=groups,
            vocab_size=128256 if large and head else 32000,
            tie_word_embeddings=head,
        )
        shape = {"inference": (8, 1024), "training": (2, 1024), "decode": (1, 128)}[task]
        small = (1, 32) if task == "decode" else (2, 128)
        model = hf.LlamaForCausalLM(config) if head else hf.LlamaModel(config)
        return model, torch.randint(1000, shape if large else small)
    layers = 12 if large else 4
    if name == "GPT-2":
        config = hf.GPT2Config(n_layer=layers)
        model = hf.GPT2LMHeadModel(config) if head else hf.GPT2Model(config)
        return model, torch.randint(1000, (8, 1024) if large else (2, 128))
    if name == "BERT":
        config = hf.BertConfig(num_hidden_layers=layers, num_labels=CLASSES)
        bare = functools.partial(hf.BertModel, add_pooling_layer=False)
        model = hf.BertForSequenceClassification(config) if head else bare(config)
        return model, torch.randint(1000, (32, 512) if large else (4, 128))
    images = torch.randn(64 if large else 2, 3, 224, 224, dtype=float_dtype(device))
    if name == "ViT":
        config = hf.ViTConfig(num_hidden_layers=layers, num_labels=CLASSES)
        bare = functools.partial(hf.ViTModel, add_pooling_layer=False)
        return hf.ViTForImageClassification(config) if head else bare(config), images
    widths = [64, 128, 256, 512]
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=widths, num_labels=CLASSES
    )
    return hf.ResNetForImageClassification(config) if head else hf.ResNetModel(config), images
