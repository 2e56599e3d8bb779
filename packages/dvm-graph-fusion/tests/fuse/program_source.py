"""Generate the source of a small module tree, and perhaps of a function that uses it.

In the tables, ``{a|b}`` is a choice and ``BODY`` stands for further statements. Each body turns
``x`` and ``b`` (floats, four columns), ``gate`` (three integers), ``rate`` and ``count`` into
``y``. Rounding must not grow or flip a branch: so only ``gate`` is ever tested, every function is
smooth where it is used, and the norms have a large epsilon.
"""

import re
import textwrap
from typing import NamedTuple

ARITHMETIC = [
    "y = y.{sin|cos|tanh|sigmoid}() + {x|b} * 0.5",
    "y = y.tanh() * {x|b|self.bias}",
    "y = F.{gelu|silu|softplus}(y) - self.bias",
    "y = y - y.mean({0|1}, keepdim=True) * 0.5",
    "y = y.softmax({0|-1}) + b * 0.5",
    "y = y.cumsum({0|1}) * 0.25",
    "y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1)",
    "y = {y @ self.weight|F.linear(y, self.weight, self.bias)}",
    "y = torch.cat([y[:, 2:], -y[:, :2]], 1)",
    "y = y + {torch.rand(4)|(torch.arange(4) / 3)|torch.full((4,), 0.1)}.to(y.dtype)",
    "kept.append({y|y.sum()|y.sin()|gate / 2|gate > 1|torch.ones(2)})",
    "y = Reversed.apply(y)",
]
NUMBERS = [
    "y = y * {rate|(1 - rate)|rate**2} + b * 0.5",
    "y = y.add(b, alpha=rate)",
    "y = y / (count + {1|y.shape[0]})",
    "y = y + y.new_tensor([rate, 1 - rate, count, 0]) * 0.25",
    "y = y.roll(count, 1)",
    "kept.append({gate * count|gate * rate|gate == count|rate * 2|count})",
]
STATE = [
    "y = y * {SCALE|self.gain|self.amount|self.half_amount|SLOTTED.size|LEVEL.get()}",
    "y = y + {OFFSETS|self.plain|self.average|CONFIG.inner.shift}",
    "y = {ACTIVATION|scaled|shifted|self.method}(y)",
    "y = y * SETTINGS['terms'][1]['gain'] + SETTINGS['terms'][0]",
    "y = getattr(torch, SETTINGS['mode'])(y)",
    "y = y + {getattr(self, 'extra', 0.0)|SETTINGS.get('extra', 0.0)|sum(self.sizes) / 4}",
    "if self.lazy is None:\n    self.lazy = torch.arange(4) / 4\ny = y + self.lazy.to(y.dtype)",
    "token = LEVEL.set(0.25)\ny = y * LEVEL.get()\nLEVEL.reset(token)",
]
ALIASING = [
    "y = y.{t().contiguous().t()|flatten().view(-1, 4)|unsqueeze(0)[0]|contiguous()|to(x.dtype)}",
    "y = y * 0.5\ny{[0]|[:, 1]|[:, ::2]|.t()}.{add_(1)|mul_(-0.5)|zero_()}",
    "y = y * 0.5\nkept.append(y{[0]|.t()|[:, 1:]|.detach()|.data})\ny.{add_(b)|neg_()}",
    "y = y + b\ny[:, {0|3}] = x[:, 1]",
    "y = y + b\ny.{detach()|data}.mul_(0.5)",
    "y = y.sin() + y.{detach()|data} * 0.5",
    "y = (y + b).{tanh_|sigmoid_}()",
    "y = F.{relu|leaky_relu|silu}(y.tanh() + SIGNS, inplace=True)",
    "kept.append({x|b|gate|x[0]|x.t()|x.detach()|x.expand(2, -1, -1)|self.bias|self.weight[1]})",
    "kept.extend(y.{chunk(2, 1)|unbind(1)})",
]
WRITES = [
    "{x|b|x[0]}.{mul_(0.5)|add_(rate)}\ny = y + {x|b} * 0.5",
    "x.copy_({x - b|y.sin()|y.detach()})\ny = y + b * 0.5",
    "gate.{neg_()|add_(1)|clamp_(1, 3)}",
    "self.average.mul_(0.5).add_(y.detach().mean(0), alpha=0.25)",
    "self.cache[{0|count}] = y.detach()[0].tanh()\ny = y + self.cache.mean(0)",
    "self.cache.data.mul_(0.5)\nkept.append(self.cache{[1]|.sum()})",
    "self.steps{.add_(1)| += 1}\ny = y + self.steps % 2",
    "with torch.no_grad():\n    self.bias.mul_(0.9)",
]
RANDOM = [
    "y = F.dropout(y, {0.25|0.5|rate / 2}, self.training)",
    "y = F.dropout(y * 0.5, 0.25, inplace=True)",
    "y = y + torch.{rand_like|randn_like}(y) * 0.25",
    "y = y[torch.randperm(len(y))]",
    "y = y * torch.empty_like(y).{bernoulli_(0.5)|uniform_()}",
    "torch.rand(3)",
]
VALUE_READS = [
    "y = y * ({gate[0].item()|int(gate.sum())|float(gate[1])|sum(gate.tolist())} / 8)",
    "y = y + {gate[gate > 1].sum()|len(gate.nonzero())|gate.unique().numel()} / 4",
    "kept.append({gate.tolist()|gate.max().item()|gate.nonzero()})",
]
# Each raises for some gates.
RAISING = [
    "y = y + self.weight[gate].mean(0)",
    "y = y + y.index_select(1, gate).mean(1, keepdim=True) * 0.5",
    "y = y + (6 // gate).sum() / 16",
    "{6 // gate|self.bias[gate]}",
    "y = y + torch.linalg.cholesky(gate.diag().float()).sum() / 8",
    "if gate.min() < 0:\n    raise ValueError('negative')",
]
SIDE_EFFECTS = [
    "self.calls += 1\ny = y + self.calls % 2",
    "globals()['CALLS'] += 1\ny = y + CALLS % 3 / 2",
    "y = y + {tick() % 2|next(TICKS) % 2|RANDOM.random()}",
    "y = y + torch.rand(4, generator=GENERATOR).to(y.dtype)",
    "log('forward', {y|count})",
    "self.last = y.detach()",
    "self.average = self.average * 0.5 + y.detach().tanh().mean(0)",
    "self.flag = not self.flag",
    "if y.requires_grad:\n    y = y * 0.5\n    y.register_hook({halve|logger('inside')})",
]
CONDITIONS = [
    "{self.flag|self.training|SCALE > 0|count in SETTINGS['skipped']|hasattr(self, 'extra')}",
    "{count % 2|rate > 0.4|isinstance(rate, int)}",
    "{len(x) > 3|x.is_contiguous()|x is b|x.dtype == torch.float32|b.dim() == 1}",
    "{x.requires_grad|torch.is_grad_enabled()|torch.is_autocast_enabled('cpu')}",
    "{gate.sum() > 0|(gate > 0).all()|gate[0].item() == 1|2 in gate.tolist()[1:]}",
    "{gate.sum() > 4|bool(gate[0] - 1)|torch.equal(gate, gate.abs())}",
]
CONTROL = [
    *(f"if {condition}:\n    BODY\nelse:\n    BODY" for condition in CONDITIONS),
    "for _ in {range(2)|range(CONFIG.depth)|self.sizes|range(int(gate[0]))}:\n    BODY",
    "left = gate[1].clamp(max=2)\nwhile left > 0:\n    left = left - 1\n    y = y.sin() + b * 0.5",
    "try:\n    BODY\n    RAISING\nexcept (IndexError, RuntimeError, ValueError):\n    BODY",
    "outer = y\nwith torch.no_grad():\n    BODY\ny = (y + outer) * 0.5",
    "with torch.{enable_grad()|autocast('cpu', enabled=False)|autocast('cpu')}:\n    BODY\n"
    "    y = y.to(x.dtype) @ self.weight\nkept.append(y)\ny = y.to(x.dtype)",
]
LAYERS = [
    "nn.Linear(4, 4)",
    "nn.LayerNorm(4, eps=0.5)",
    "nn.BatchNorm1d(4, eps=0.5{|, momentum=None|, affine=False})",
    "nn.Dropout(0.25)",
    "nn.Sequential(nn.Linear(4, 4), nn.{SiLU|Mish}(inplace=True), nn.Dropout(0.25))",
    "nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=0.5), nn.GELU())",
]
SIMPLE = [
    (ARITHMETIC, 20),
    (NUMBERS, 8),
    (STATE, 18),
    (ALIASING, 14),
    (WRITES, 6),
    (RANDOM, 5),
    (VALUE_READS, 3),
    (RAISING, 3),
    (SIDE_EFFECTS, 3),
]
RESULTS = [
    "y",
    "y, kept",
    "y, y.sin().sum(), *kept",
    "y, y, y[0], None, kept",
    "{Box|Pair}(y, kept)",
    "dict(loss=y.square().mean(), y=Box(y), kept=kept)",
]
PARAMETERS = "x, b, gate, rate, count"
# By way of passing: the parameters, the line that unpacks them, and the caller's arguments.
PASSINGS = {
    "positional": (PARAMETERS, "", PARAMETERS),
    "keywords": ("x, *, b, gate, count, rate=0.5", "", "x, gate=gate, b=b, rate=rate, count=count"),
    "tuple": ("x, rest", "b, gate, (rate, count) = rest", "x, (b, gate, [rate, count])"),
    "dict": (
        "batch, gate, count",
        "x, b, rate = batch['x'], batch['b'], batch['rate']",
        "dict(x=x, b=b, rate=rate), gate, count",
    ),
    "dataclass": (
        "box, gate, count",
        "x, (b, rate) = box.first, box.second",
        "Box(x, Pair(b, rate)), gate, count",
    ),
}


class Program(NamedTuple):
    source: str
    call: str  # an expression in PARAMETERS
    fused: list  # the globals to fuse
    bodies: list  # of (the path of ``self``, the statements that use it)
    layers: list  # the paths of the modules from torch.nn


def choose(generator, templates):
    """One of the templates, with its choices made."""
    return re.sub(
        r"\{([^{}]*\|[^{}]*)\}",
        lambda match: generator.choice(match[1].split("|")),
        generator.choice(templates),
    )


def indent(text, levels=1):
    return textwrap.indent(text, "    " * levels)


class Writer:
    def __init__(self, generator):
        self.generator = generator
        self.definitions, self.bodies, self.layers = [], [], []

    def simple(self):
        tables, weights = zip(*SIMPLE, strict=True)
        return choose(self.generator, self.generator.choices(tables, weights)[0])

    def statement(self, nesting=0):
        if self.generator.random() > (0.22, 0.1, 0)[nesting]:
            return self.simple()
        parts = {
            "BODY": lambda: self.statement(nesting + 1),
            "RAISING": lambda: choose(self.generator, RAISING),
        }
        text = choose(self.generator, CONTROL)
        return re.sub(r"    (BODY|RAISING)", lambda match: indent(parts[match[1]]()), text)

    def body(self, path, calls, unpacking, result):
        statements = [self.statement() for _ in range(self.generator.randint(1, 4))] + calls
        self.generator.shuffle(statements)
        start = choose(self.generator, ["y, kept = {x + b|x * 0.5|x.sin()|x}, []"])
        text = "\n".join(filter(None, [unpacking, start, *statements, f"return {result}"]))
        self.bodies.append((path, text))
        return text

    def module(self, path, depth, passing="positional", result="y"):
        """Define a class for the module at this path, and return its name."""
        members, calls = ["super().__init__()"], []
        for number in range(self.generator.randint(0, 2)):
            members.append(f"self.layer{number} = {choose(self.generator, LAYERS)}")
            calls.append(f"y = self.layer{number}(y)")
            self.layers.append(f"{path}.layer{number}")
        for number in range(self.generator.randint(0, depth)):
            child = self.module(f"{path}.child{number}", depth - 1)
            members.append(f"self.child{number} = {child}()")
            call = f"y = self.child{number}(y * 0.5, b, gate, rate, count)"
            calls += [call] * self.generator.choice([1, 1, 1, 2])
        parameters, unpacking, _ = PASSINGS[passing]
        body, name = self.body(path, calls, unpacking, result), f"Block{len(self.definitions)}"
        self.definitions.append(
            f"class {name}(Base):\n    def __init__(self):\n"
            + indent("\n".join(members), 2)
            + f"\n\n    def forward(self, {parameters}):\n{indent(body, 2)}"
        )
        return name


def make_program(generator):
    writer, passing = Writer(generator), generator.choice(["positional", *PASSINGS])
    parameters, unpacking, arguments = PASSINGS[passing]
    result = choose(generator, RESULTS)
    kind = generator.choice(["module", "module", "module", "function", "function", "both"])
    if kind == "module":
        model = writer.module("model", generator.choice([0, 1, 1, 2]), passing, result)
        fused = ["model"]
    else:
        calls = ["y = model(y * 0.5, b, gate, rate, count)"] if kind == "both" else []
        model = writer.module("model", 0) if calls else "Base"
        body = re.sub(r"\bself\b", "model", writer.body("model", calls, unpacking, result))
        writer.definitions.append(f"def function({parameters}):\n{indent(body)}")
        fused = ["model", "function"] if calls and generator.random() < 0.5 else ["function"]
    source = "\n\n\n".join([*writer.definitions, f"model = {model}()\n"])
    return Program(source, f"{fused[-1]}({arguments})", fused, writer.bodies, writer.layers)
