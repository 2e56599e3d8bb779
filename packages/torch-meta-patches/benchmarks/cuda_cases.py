"""The steps and calls whose behaviour on a real GPU is recorded, and predicted on meta."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Block(nn.Module):
    def __init__(self, width: int, dropout: float, experts: int) -> None:
        super().__init__()
        self.dropout, self.experts = dropout, experts
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.router = nn.Linear(width, max(experts, 1))
        self.up = nn.Parameter(torch.randn(max(experts, 1), width, 4 * width) * 0.02)
        self.down = nn.Parameter(torch.randn(max(experts, 1), 4 * width, width) * 0.02)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), self.dropout)
        rows = self.norm2(x).flatten(0, 1)
        if not self.experts:
            rows = F.gelu(rows @ self.up.squeeze(0)) @ self.down.squeeze(0)
            return x + F.dropout(rows, self.dropout).view_as(x)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        order = chosen.flatten().argsort()
        ends = chosen.flatten().bincount(minlength=self.experts).cumsum(0, dtype=torch.int32)
        hidden = F.gelu(torch._grouped_mm(rows[order // 2], self.up, ends))
        rows = torch._grouped_mm(hidden, self.down, ends)[order.argsort()]
        return x + (rows.unflatten(0, (-1, 2)) * weights[..., None]).sum(1).view_as(x)


class PlainTransformer(nn.Module):
    """Needs only torch, so its recorded peaks hold whatever transformers is installed."""

    def __init__(self, dropout: float = 0.0, experts: int = 0, recompute: bool = False) -> None:
        super().__init__()
        self.recompute = recompute
        self.embed, self.head = nn.Embedding(8192, 1024), nn.Linear(1024, 8192)
        self.blocks = nn.ModuleList(Block(1024, dropout, experts) for _ in range(6))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        x = self.embed(input_ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@dataclass(frozen=True)
class Step:
    model: str
    """A transformers class, or "plain"."""
    mode: str
    batch: int
    tokens: int
    """0 for a model of images."""
    dtype: torch.dtype = BF16
    config: dict[str, Any] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    padded: bool = False
    checkpointing: bool = False

    def build(self, device: str) -> nn.Module:
        with torch.device(device):
            if self.model == "plain":
                model = PlainTransformer(**self.config, recompute=self.checkpointing)
                return model.to(self.dtype).train(self.mode in ("backward", "adamw"))
            import transformers

            model_class = getattr(transformers, self.model)
            config = model_class.config_class(**self.config)
            model = model_class._from_config(config, dtype=self.dtype)
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        return model.train(self.mode in ("backward", "adamw"))

    def inputs(self, device: str) -> dict[str, torch.Tensor]:
        if not self.tokens:
            labels = torch.zeros(self.batch, dtype=torch.long).to(device)
            inputs = {"pixel_values": torch.randn(self.batch, 3, 224, 224).to(device, self.dtype)}
        else:
            labels = torch.randint(5, 8000, (self.batch, self.tokens)).to(device)
            inputs = {"input_ids": labels}
        if self.padded:
            mask = torch.ones(self.batch, self.tokens, dtype=torch.long)
            mask[0, -8:] = 0
            inputs["attention_mask"] = mask.to(device)
        return inputs | ({"labels": labels} if self.mode in ("backward", "adamw") else {})

    def run(self, model: Any, device: str) -> None:
        inputs = self.inputs(device)
        autocast = torch.autocast(device, self.autocast, enabled=self.autocast is not None)
        if self.mode == "generate":
            model.generate(**inputs, max_new_tokens=8, min_new_tokens=8, pad_token_id=0)
        elif self.mode == "inference":
            with torch.no_grad(), autocast:
                model(**inputs)
        else:
            optimizer = torch.optim.AdamW(model.parameters()) if self.mode == "adamw" else None
            for _ in range(2 if optimizer else 1):  # The second step starts with Adam's state.
                with autocast:
                    loss = model(**inputs)
                    loss = getattr(loss, "loss", loss)
                loss.backward()
                if optimizer:
                    optimizer.step()
                    optimizer.zero_grad()


LLAMA = {
    "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6,
    "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 8192,
}  # fmt: skip
MIXTRAL = LLAMA | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
LOOPED = MIXTRAL | {"experts_implementation": "eager"}
DEEPSEEK = {
    "hidden_size": 1024, "intermediate_size": 4096, "moe_intermediate_size": 512,
    "num_hidden_layers": 4, "first_k_dense_replace": 1, "n_routed_experts": 64,
    "num_attention_heads": 16, "num_key_value_heads": 16, "vocab_size": 16384,
}  # fmt: skip
T5 = {"decoder_start_token_id": 0}
STEPS = {
    "plain inference": Step("plain", "inference", 32, 2048),
    "plain inference, autocast": Step("plain", "inference", 32, 2048, FP32, autocast=BF16),
    "plain backward, fp32": Step("plain", "backward", 8, 1024, FP32),
    "plain backward, dropout": Step("plain", "backward", 8, 2048, config={"dropout": 0.1}),
    "plain AdamW, fp16 autocast": Step("plain", "adamw", 8, 1024, FP32, autocast=FP16),
    "plain backward, checkpointing": Step("plain", "backward", 16, 2048, checkpointing=True),
    "plain inference, experts": Step("plain", "inference", 16, 2048, config={"experts": 8}),
    "plain AdamW, experts": Step("plain", "adamw", 4, 1024, config={"experts": 8}),
    "Llama inference": Step("LlamaForCausalLM", "inference", 8, 4096, config=LLAMA),
    "Llama inference, padded": Step(
        "LlamaForCausalLM", "inference", 8, 4096, BF16, LLAMA, padded=True
    ),
    "Llama generation": Step("LlamaForCausalLM", "generate", 16, 2048, config=LLAMA),
    "Llama AdamW": Step("LlamaForCausalLM", "adamw", 1, 1024, config=LLAMA),
    "Llama backward, fp32": Step("LlamaForCausalLM", "backward", 1, 1024, FP32, LLAMA),
    "Llama backward, autocast": Step("LlamaForCausalLM", "backward", 2, 1024, FP32, LLAMA, BF16),
    "Llama backward, checkpointing": Step(
        "LlamaForCausalLM", "backward", 4, 2048, config=LLAMA, checkpointing=True
    ),
    "GPT-2 AdamW, dropout, autocast": Step(
        "GPT2LMHeadModel", "adamw", 2, 1024, FP32, autocast=BF16
    ),
    "BERT backward, dropout, padded": Step("BertForMaskedLM", "backward", 16, 512, padded=True),
    "T5 backward, dropout": Step("T5ForConditionalGeneration", "backward", 16, 512, config=T5),
    "T5 backward, unfused attention": Step(
        "T5ForConditionalGeneration",
        "backward",
        16,
        512,
        BF16,
        T5 | {"attn_implementation": "eager"},
    ),
    "Mixtral inference": Step("MixtralForCausalLM", "inference", 16, 2048, config=MIXTRAL),
    "Mixtral backward": Step("MixtralForCausalLM", "backward", 4, 1024, config=MIXTRAL),
    "Mixtral backward, looped experts": Step(
        "MixtralForCausalLM", "backward", 4, 1024, config=LOOPED
    ),
    "DeepSeek-V3 backward": Step("DeepseekV3ForCausalLM", "backward", 4, 1024, config=DEEPSEEK),
    "ViT backward, autocast": Step(
        "ViTForImageClassification", "backward", 48, 0, FP32, autocast=BF16
    ),
    "ResNet-50 backward": Step("ResNetForImageClassification", "backward", 48, 0, FP32),
    "ResNet-50 inference": Step("ResNetForImageClassification", "inference", 256, 0),
}


def attention_calls(device: str) -> dict[str, tuple[list[torch.Tensor], dict[str, Any]]]:
    """A grid of arguments for ``scaled_dot_product_attention``."""
    calls = {}
    grid = itertools.product(
        (BF16, FP32),
        ((64, 64), (20, 20), (192, 128), (256, 256), (512, 512)),
        ((32, 32), (1, 32), (16, 32), (1, 1)),
        ("none", "causal", "mask", "mask3d", "learned", "dropout"),
        (4, 2),
        (False, True),
    )
    for dtype, (size, value_size), (queries, keys), extra, heads, grad in grid:
        shapes = (2, 4, queries, size), (2, heads, keys, size), (2, heads, keys, value_size)
        inputs = [torch.empty(s, dtype=dtype, device=device, requires_grad=grad) for s in shapes]
        options = {"enable_gqa": heads != 4, "is_causal": extra == "causal"}
        if extra == "dropout":
            options["dropout_p"] = 0.1
        elif extra == "learned":
            bias = torch.empty(1, 4, queries, keys, dtype=dtype, device=device)
            options["attn_mask"] = bias.requires_grad_()
        elif extra.startswith("mask"):
            shape = (2, 1, queries, keys) if extra == "mask" else (1, queries, keys)
            options["attn_mask"] = torch.ones(shape, dtype=torch.bool, device=device)
        name = f"{dtype} d={size},{value_size} n={queries},{keys} {extra} kv={heads} grad={grad}"
        calls[name] = inputs, options
    return calls


def dtype_calls(device: str) -> dict[str, Callable[[], Any]]:
    """Calls that mix dtypes or depend on the device, each giving one tensor or raising."""

    def f(*shape: int, dtype: torch.dtype = FP32) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=device)

    def b(*shape: int) -> torch.Tensor:
        return f(*shape, dtype=BF16)

    def i(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.long, device=device)

    def grouped(left: torch.dtype, right: torch.dtype, inner: int = 16) -> torch.Tensor:
        ends = torch.tensor([4, 8], dtype=torch.int32, device=device)
        return torch._grouped_mm(f(8, inner, dtype=left), f(2, inner, 32, dtype=right), ends)

    def recurrent(layer: type[nn.RNNBase]) -> torch.Tensor:
        with torch.autocast(device, BF16):
            return layer(8, 8, device=device)(f(3, 2, 8))[0]

    return {
        "mm": lambda: f(2, 2) @ b(2, 2),
        "bmm": lambda: f(2, 2, 2) @ b(2, 2, 2),
        "mv": lambda: f(2, 2) @ b(2),
        "dot": lambda: f(2) @ b(2),
        "linear bias": lambda: F.linear(b(2, 2), b(2, 2), f(2)),
        "baddbmm": lambda: torch.baddbmm(f(2, 2, 2), b(2, 2, 2), b(2, 2, 2)),
        "conv weight": lambda: F.conv2d(f(1, 2, 4, 4), b(2, 2, 1, 1)),
        "conv bias": lambda: F.conv2d(b(1, 2, 4, 4), b(2, 2, 1, 1), f(2)),
        "layer_norm fp32 weight": lambda: F.layer_norm(b(2, 4), (4,), f(4), f(4)),
        "layer_norm bf16 weight": lambda: F.layer_norm(f(2, 4), (4,), b(4), b(4)),
        "group_norm fp32 weight": lambda: F.group_norm(b(2, 4, 4), 2, f(4), f(4)),
        "batch_norm fp32 weight": lambda: F.batch_norm(b(2, 4, 4), f(4), f(4), f(4), f(4)),
        "batch_norm bf16 weight": lambda: F.batch_norm(f(2, 4, 4), b(4), b(4), b(4), b(4)),
        "rms_norm fp32 weight": lambda: F.rms_norm(b(2, 4), (4,), f(4)),
        "prelu": lambda: F.prelu(f(2, 2), b(1)),
        "attention": lambda: F.scaled_dot_product_attention(
            f(1, 1, 8, 8), b(1, 1, 8, 8), b(1, 1, 8, 8)
        ),
        "index_put": lambda: f(2).index_put_((i(2),), b(2)),
        "index_add": lambda: f(2).index_add_(0, i(2), b(2)),
        "index_copy": lambda: f(2).index_copy(0, i(2), b(2)),
        "scatter": lambda: f(2).scatter(0, i(2), b(2)),
        "scatter_add": lambda: f(2).scatter_add(0, i(2), b(2)),
        "lerp": lambda: torch.lerp(f(2), b(2), 0.5),
        "lerp scalar tensor": lambda: torch.lerp(f(2), b(), 0.5),
        "cross_entropy weight": lambda: F.cross_entropy(b(2, 2), i(2), f(2)),
        "float into int": lambda: i(2).add_(f(2)),
        "int times float": lambda: i(2).mul_(0.5),
        "float indices": lambda: F.embedding(f(2), f(2, 2)),
        "add": lambda: f(2) + b(2),
        "add in place": lambda: b(2).add_(f(2)),
        "cat": lambda: torch.cat([f(2), b(2)]),
        "where": lambda: torch.where(i(2) == 0, f(2), b(2)),
        "mse_loss": lambda: F.mse_loss(b(2), f(2)),
        "grouped_mm bf16": lambda: grouped(BF16, BF16),
        "grouped_mm fp16": lambda: grouped(FP16, FP16),
        "grouped_mm fp32": lambda: grouped(FP32, FP32),
        "grouped_mm fp32, 16-byte rows": lambda: grouped(FP32, FP32, inner=4),
        "grouped_mm fp32, unaligned": lambda: grouped(FP32, FP32, inner=6),
        "grouped_mm fp64": lambda: grouped(torch.float64, torch.float64),
        "grouped_mm mixed": lambda: grouped(FP32, BF16),
        "autocast LSTM": lambda: recurrent(nn.LSTM),
        "autocast GRU": lambda: recurrent(nn.GRU),
    }


def outcome(call: Callable[[], torch.Tensor]) -> str:
    try:
        return str(call().dtype)
    except (RuntimeError, ValueError, TypeError):
        return "refused"
