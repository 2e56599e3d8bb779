"""The timed kernels, written as model and optimizer code computes them, and their inputs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness import float_dtype
from torch import Tensor

aten = torch.ops.aten

HEAD, BATCH, CHANNELS, EXPERTS, WORDS = 128, 8, 128, 64, 32000


def adam(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
    mean.mul_(0.9).add_(grad, alpha=0.1)
    square.mul_(0.99).addcmul_(grad, grad, value=0.01)
    return param.addcdiv_(mean, square.sqrt() + 1e-3, value=-1e-3), mean, square


def momentum(param: Tensor, grad: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
    velocity.mul_(0.9).add_(grad + 0.01 * param)
    return param.sub_(velocity, alpha=1e-3), velocity


def rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    wide = total.float()
    return total, weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def layer_norm_backward(grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    return aten.native_layer_norm_backward(
        grad, x, weight.shape, mean, rstd, weight, weight, [True, True, True]
    )


def rms_norm_backward(grad: Tensor, x: Tensor, rstd: Tensor, weight: Tensor) -> Any:
    normal, scaled = x * rstd, (grad * weight).float()
    dx = (scaled - normal * (scaled * normal).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (grad * normal).sum(0).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.view(x.shape[0], -1, HEAD).transpose(0, 1)
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat((-high, low), -1) * sin


def gemma_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    normal = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return (normal * (1.0 + weight.float())).type_as(x)


def qk_norm(queries: Tensor, keys: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    heads = (x.unflatten(-1, (-1, HEAD)) for x in (queries, keys))
    return tuple(F.rms_norm(x, (HEAD,), weight, 1e-6) for x in heads)


def ada_ln(x: Tensor, branch: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    total = x + gate[:, None] * branch
    normal = F.layer_norm(total, total.shape[-1:], eps=1e-6)
    return total, normal * (1 + scale[:, None]) + shift[:, None]


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Any:
    return F.batch_norm(x, mean, variance, weight, bias, training=True).relu(), mean, variance


def snake(x: Tensor, log_frequency: Tensor) -> Tensor:
    frequency = log_frequency.exp()[:, None, None]
    return x + (frequency + 1e-9).reciprocal() * torch.sin(frequency * x).pow(2)


def gelu_backward(grad: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    dx = aten.gelu_backward(grad, x)
    return dx, dx.sum(0)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    scaled = (scores / math.sqrt(HEAD)).masked_fill(~mask, torch.finfo(scores.dtype).min)
    return scaled.softmax(-1, dtype=torch.float32).to(scores.dtype)


def gating(x: Tensor) -> tuple[Tensor, ...]:
    """Each token's weight for its best expert, and the losses for balance and for large logits."""
    logits = x.view(-1, EXPERTS).float()
    shares = logits.softmax(-1)
    best = shares.amax(-1, keepdim=True)
    balance = EXPERTS * ((shares == best).float().mean(0) * shares.mean(0)).sum()
    return best.to(x.dtype), balance, logits.logsumexp(-1).square().mean()


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    logits, targets = logits.float(), targets.float()
    chance = logits.sigmoid()
    right = chance * targets + (1 - chance) * (1 - targets)
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return ((0.25 * targets + 0.75 * (1 - targets)) * (1 - right) ** 2 * entropy).mean()


def distillation_loss(student: Tensor, teacher: Tensor) -> Tensor:
    guessed, taught = (student.float() / 2).log_softmax(-1), (teacher.float() / 2).softmax(-1)
    return 4 * F.kl_div(guessed, taught, reduction="batchmean")


def language_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The ops of ``cross_entropy``, then those that autograd runs for it."""
    mean, ignored = 1, -100
    logs = logits.float().log_softmax(-1)
    loss, count = aten.nll_loss_forward(logs, labels, None, mean, ignored)
    grad = aten.nll_loss_backward(torch.ones_like(loss), logs, labels, None, mean, ignored, count)
    return loss, aten._log_softmax_backward_data(grad, logs, -1, logs.dtype).to(logits.dtype)


def mean_pooling(tokens: Tensor, mask: Tensor) -> Tensor:
    weights = mask[..., None].to(tokens.dtype)
    return F.normalize((tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9), dim=-1)


def lion(param: Tensor, grad: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    param.mul_(1 - 1e-6).add_((mean * 0.9 + grad * 0.1).sign(), alpha=-1e-4)
    return param, mean.mul_(0.99).add_(grad, alpha=0.01)


def adafactor(param: Tensor, grad: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, ...]:
    square = grad.float().square() + 1e-30
    rows.mul_(0.99).add_(square.mean(1), alpha=0.01)
    columns.mul_(0.99).add_(square.mean(0), alpha=0.01)
    update = (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt() * grad
    update = update / update.square().mean().sqrt().clamp(min=1.0)
    return param.sub_(update.to(param.dtype), alpha=1e-3), rows, columns


def rms_prop(param: Tensor, grad: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    square.mul_(0.99).addcmul_(grad, grad, value=0.01)
    return param.addcdiv_(grad, square.sqrt().add_(1e-8), value=-1e-3), square


def fake_quantize(x: Tensor) -> Tensor:
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True).clamp(min=1e-5) / 127
    return ((wide / scale).round().clamp(-127, 127) * scale).to(x.dtype)


def diffusion_step(sample: Tensor, plain: Tensor, prompted: Tensor) -> Tensor:
    """Classifier-free guidance, then a step of DDIM."""
    now, then = 0.6, 0.7
    noise = plain.float() + 7.5 * (prompted.float() - plain.float())
    clean = ((sample - math.sqrt(1 - now) * noise) / math.sqrt(now)).clamp(-1, 1)
    return (math.sqrt(then) * clean + math.sqrt(1 - then) * noise).to(sample.dtype)


# Each letter names an input: see make_inputs.
KERNELS: dict[str, tuple[Callable[..., Any], str]] = {
    "SwiGLU": (lambda a, b: F.silu(a) * b, "mm"),
    "GeGLU": (lambda a, b: F.gelu(a) * b, "mm"),
    "bias + tanh GELU": (lambda x, bias: F.gelu(x + bias, approximate="tanh"), "mr"),
    "Adam": (adam, "mmmp"),
    "SGD with momentum": (momentum, "mmm"),
    "LayerNorm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), "mrr"),
    "LayerNorm backward": (layer_norm_backward, "mmssr"),
    "add + RMSNorm": (rms_norm, "mmr"),
    "RMSNorm backward": (rms_norm_backward, "mmsr"),
    "softmax": (lambda x: x.softmax(-1), "m"),
    "softmax backward": (lambda dy, y: aten._softmax_backward_data(dy, y, -1, y.dtype), "mp"),
    "rotary embedding": (rotary, "maa"),
    "cross-entropy": (lambda x, labels: F.cross_entropy(x.float(), labels), "ml"),
    "row sum": (lambda a, b: (a * b).sum(1), "mm"),
    "column sum": (lambda a, b: (a * b).sum(0), "mm"),
    "full sum": (lambda x: x.square().sum(), "m"),
    "broadcast": (lambda x, row, column: (x * row + column).relu(), "mrc"),
    "transposed": (lambda a, b: a * 2 + b, "mt"),
    "logit soft-capping": (lambda x: (x / 30.0).tanh() * 30.0, "m"),
    "Gemma norm": (gemma_norm, "mr"),
    "QK norm": (qk_norm, "mmh"),
    "GroupNorm + SiLU": (lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), "Ikk"),
    "adaLN modulation": (ada_ln, "SSBBB"),
    "BatchNorm training": (batch_norm, "Ikkkv"),
    "quick GELU": (lambda x: x * torch.sigmoid(1.702 * x), "m"),
    "snake": (snake, "Ik"),
    "Mish": (lambda x: x * F.softplus(x).tanh(), "m"),
    "GELU backward + bias gradient": (gelu_backward, "mm"),
    "SwiGLU backward": (swiglu_backward, "mmm"),
    "masked softmax": (masked_softmax, "SK"),
    "MoE gating": (gating, "m"),
    "focal loss": (focal_loss, "mb"),
    "Huber loss": (lambda x, target: F.huber_loss(x.float(), target.float()), "mm"),
    "distillation loss": (distillation_loss, "mm"),
    "language loss + backward": (language_loss, "WL"),
    "cosine similarity": (lambda a, b: F.cosine_similarity(a, b, dim=-1), "mm"),
    "masked mean pooling": (mean_pooling, "ST"),
    "EMA": (lambda average, param: average.lerp_(param, 1e-3), "mm"),
    "Lion": (lion, "mmm"),
    "Adafactor": (adafactor, "mmRC"),
    "RMSprop": (rms_prop, "mmp"),
    "fake quantization": (fake_quantize, "m"),
    "diffusion step": (diffusion_step, "III"),
}


def make_inputs(letters: str, shape: tuple[int, int], device: str) -> list[Tensor]:
    """Images, sequences and logits have about as many elements as a matrix of this shape."""
    rows, columns = shape
    length, tokens = rows // BATCH, rows * columns // WORDS
    area = rows * columns // (BATCH * CHANNELS)
    height = 2 ** (area.bit_length() // 2)
    torch.manual_seed(0)
    normal = functools.partial(torch.randn, device=device, dtype=float_dtype(device))

    def padding(places: int) -> Tensor:
        lengths = torch.linspace(places, places // 2, BATCH, device=device)
        return torch.arange(places, device=device) < lengths[:, None]

    makers = {
        "m": lambda: normal(shape),  # a matrix
        "p": lambda: normal(shape).abs(),  # a positive one
        "b": lambda: (normal(shape) > 1).to(float_dtype(device)),  # one of zeros and ones
        "t": lambda: normal(columns, rows).t(),
        "r": lambda: normal(columns),  # a row
        "c": lambda: normal(rows, 1),  # a column
        "s": lambda: normal(rows, 1).float(),  # a norm's statistics
        "R": lambda: normal(rows).float().abs(),  # an optimizer's, for each row
        "C": lambda: normal(columns).float().abs(),  # and for each column
        "a": lambda: normal(rows, HEAD),  # a table of angles
        "h": lambda: normal(HEAD),
        "l": lambda: torch.randint(columns, (rows,), device=device),  # labels
        "W": lambda: normal(tokens, WORDS),  # wide logits
        "L": lambda: torch.randint(WORDS, (tokens,), device=device),  # their labels
        "I": lambda: normal(BATCH, CHANNELS, height, area // height),  # images
        "k": lambda: normal(CHANNELS),
        "v": lambda: normal(CHANNELS).abs(),  # variances
        "S": lambda: normal(BATCH, length, columns),  # sequences
        "B": lambda: normal(BATCH, columns),  # a row for each sequence
        "T": lambda: padding(length).long(),  # a mask of tokens
        "K": lambda: padding(columns)[:, None],  # a mask of keys
    }
    return [makers[letter]() for letter in letters]
