"""What compare.py runs. Each case builds a model with random weights, and its arguments."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


def text(name, batch, length, padded=False, **settings):
    import transformers

    config = getattr(transformers, f"{name}Config")(use_cache=False, **settings)
    inputs = {"input_ids": torch.randint(config.vocab_size, (batch, length))}
    if padded:
        lengths = torch.randint(length // 2, length, (batch, 1))
        inputs["attention_mask"] = (torch.arange(length) < lengths).long()
    model = getattr(transformers, f"{name}Model")(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms and biases start as ones and zeros, which hide mistakes.
            parameter.data += torch.randn_like(parameter) * 0.05
    return model, inputs


def vision(name, batch, **settings):
    import transformers

    model = getattr(transformers, f"{name}Model")(
        getattr(transformers, f"{name}Config")(**settings)
    )
    images = torch.randn(batch, 3, 224, 224)
    # One pass gives BatchNorm real statistics, so that outputs are of a size worth checking.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.data.uniform_(0.1, 0.5)
            module.bias.data.uniform_(0.1, 0.5)
    model.train()(images)
    return model, {"pixel_values": images}


def llama(layers, width, hidden, heads, kv_heads):
    return partial(
        text,
        "Llama",
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
    )


def with_padding(name, build):
    return {name: build, f"{name}-padded": partial(build, padded=True)}


MODELS = {
    "cuda": {
        **with_padding("bert-32x512", partial(text, "Bert", 32, 512)),
        **with_padding("llama-8x1024", partial(llama(16, 2048, 8192, 32, 8), 8, 1024)),
        **with_padding("llama-1x8-graphs", partial(llama(16, 2048, 8192, 32, 8), 1, 8)),
        "resnet50-64": partial(vision, "ResNet", 64),
    },
    "cpu": {
        **with_padding("bert-4x128", partial(text, "Bert", 4, 128, num_hidden_layers=4)),
        **with_padding("llama-2x128", partial(llama(8, 576, 1536, 9, 3), 2, 128)),
        **with_padding("gpt2-1x256", partial(text, "GPT2", 1, 256, n_layer=4)),
        "vit-2": partial(vision, "ViT", 2, num_hidden_layers=4),
        "resnet50-2": partial(vision, "ResNet", 2),
        "mobilenetv2-4": partial(vision, "MobileNetV2", 4),
    },
}


class Block(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def on_images(batch, function, *layers):
    return Block(function, *layers), {"x": torch.randn(batch, 128, 28, 28)}


def on_tokens(batch, function, *layers):
    return Block(function, *layers), {"x": torch.randn(batch, 256, 512)}


def conv(kernel=1, groups=1):
    return nn.Conv2d(128, 128, kernel, padding=kernel // 2, groups=groups)


def linears(count):
    return [nn.Linear(512, 512) for _ in range(count)]


def heads(x):
    return x.unflatten(-1, (-1, 64)).transpose(1, 2)


def attend(x, mask=None, repeats=1):
    key = heads(x[..., : 512 // repeats])
    key = key.repeat_interleave(repeats, dim=1) if repeats > 1 else key
    return F.scaled_dot_product_attention(heads(x), key, key, mask)


def visible(x):
    return x.new_ones(256, 256, dtype=torch.bool)


def branches(x, a, b, c, d):
    return c(a(x).relu()) + d(b(x).relu())


def scaled_scores(x, q, k):
    return (heads(q(x)) * 0.125) @ heads(k(x)).mT


# The smallest block that each rewrite changes, by batch size. The name starts with the option.
REWRITES = {
    "fold_conv": lambda n: on_images(
        n, lambda x, a, bn, b: b(bn(a(x)).relu()), conv(), nn.BatchNorm2d(128), conv()
    ),
    "fold_linear": lambda n: on_tokens(n, lambda x, a, b: b(a(x) * 0.5 + 1), *linears(2)),
    "remove_casts": lambda n: on_tokens(n, lambda x, a, b: b(a(x).float().to(x)), *linears(2)),
    "merge_linears": lambda n: on_tokens(n, lambda x, a, b, c: a(x) * b(x) * c(x), *linears(3)),
    "merge_convs": lambda n: on_images(n, branches, conv(), conv(), conv(3), conv(3)),
    "merge_convs/pointwise": lambda n: on_images(n, lambda x, a, b: a(x) * b(x), conv(), conv()),
    "merge_convs/grouped": lambda n: on_images(n, branches, conv(3, 8), conv(3, 8), conv(), conv()),
    "fold_norm": lambda n: on_tokens(n, lambda x, ln, a: a(ln(x)), nn.LayerNorm(512), *linears(1)),
    "fold_batch_norm_forward": lambda n: on_images(
        n, lambda x, a, bn, b: b(bn(a(x).relu())), conv(), nn.BatchNorm2d(128), conv()
    ),
    "fold_attention_scale": lambda n: on_tokens(n, scaled_scores, *linears(2)),
    "onednn_linear": lambda n: on_tokens(n, lambda x, a: a(x), *linears(1)),
    "drop_mask": lambda n: on_tokens(n, lambda x: attend(x, visible(x))),
    "causal_mask": lambda n: on_tokens(n, lambda x: attend(x, visible(x).tril())),
    "grouped_query": lambda n: on_tokens(n, lambda x: attend(x, repeats=4)),
    "grouped_query/masked": lambda n: on_tokens(n, lambda x: attend(x, x[0, :, :256] > -1, 4)),
}
REWRITE_BATCH = {"cpu": 4, "cuda": 256}
