"""Small networks that give every package something to do, and the steps that tests compare."""

import torch
import torch.nn.functional as F
from installed import random_fusion
from torch import nn

# Stock Inductor draws other numbers than eager.
DROPOUT = 0.25 if random_fusion else 0.0
WARM_CALLS = 6  # fuse replays the last few of them


def causal_attention(query, key, value):
    """With the mask and the repeated heads written out, as model code often has them."""
    positions = torch.arange(query.shape[2], device=query.device)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, positions[:, None] >= positions)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.projections = nn.ModuleList(nn.Linear(32, width) for width in (32, 16, 16))
        self.mlp = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        normed = self.norm(x)
        heads = (layer(normed).unflatten(2, (-1, 8)).transpose(1, 2) for layer in self.projections)
        x = x + causal_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.dropout(self.mlp(x))


def transformer(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(50, 32), Block(), nn.Linear(32, 10)), torch.randint(
        50, (2, 6)
    )


def cnn(seed=0):
    torch.manual_seed(seed)
    norm = nn.BatchNorm2d(8)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    features = nn.Conv2d(3, 8, 3, bias=False), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    head = nn.Dropout(DROPOUT), nn.Linear(32, 10), nn.LogSoftmax(1), nn.Softsign()
    return nn.Sequential(*features, *head), torch.randn(4, 3, 6, 6)


def training_step(model, x):
    """All that a step of SGD leaves behind, the generator included."""
    model.train().zero_grad()
    output = model(x)
    output.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    gradients = [parameter.grad for parameter in model.parameters()]
    return output, gradients, list(model.buffers()), torch.get_rng_state()


@torch.no_grad()
def inference_step(model, x):
    return model.eval()(x)
