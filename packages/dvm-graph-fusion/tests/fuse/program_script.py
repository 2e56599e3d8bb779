"""Generate what is done with a program: calls, backward passes, and changes between them."""

import re
from typing import NamedTuple

from program_source import choose

# What to change, if a body has the key in it.
STATE_CHANGES = {
    "SCALE": ["SCALE = {-0.5|1|0.75}"],
    "ACTIVATION": ["ACTIVATION = {torch.sin|nn.Sigmoid()|lambda x: x * 0.5}"],
    "OFFSETS": ["OFFSETS = torch.randn({4|1}, dtype=torch.float32)", "OFFSETS.neg_()"],
    "'terms'": ["SETTINGS['terms'][1]['gain'] *= -1", "SETTINGS['terms'][0] += 0.5"],
    "'mode'": ["SETTINGS['mode'] = '{cos|tanh}'"],
    "'skipped'": ["SETTINGS['skipped'] ^= set(range(4))"],
    "SETTINGS.get": ["SETTINGS['extra'] = {0.5|1.0}"],
    "CONFIG.depth": ["CONFIG.depth = {0|2}"],
    "CONFIG.inner": ["CONFIG.inner.shift += 0.5", "CONFIG.inner = types.SimpleNamespace(shift=1)"],
    "SLOTTED": ["SLOTTED.size *= -1"],
    "LEVEL": ["LEVEL.set({-0.5|1.0})"],
    "scaled": ["set_factor({-0.5|1.0})"],
    "shifted": ["shifted.__defaults__ = (1.0,)", "shifted.__kwdefaults__['sign'] *= -1"],
    "Reversed": ["Reversed.backward = staticmethod(lambda context, gradient: gradient * 0.25)"],
    "self.gain": ["{Base|type(self)|self}.gain = {-0.5|0.25}"],
    "self.method": [
        "{Base|type(self)}.method = lambda _, x: x.cos()",
        "self.method = torch.tanh",
        "Base.method.__code__ = (lambda _, x: x.sigmoid()).__code__",
    ],
    "amount": ["self.amount *= -1"],
    "half_amount": ["Base.half_amount = property(lambda _: 0.75)"],
    "self.flag": ["self.flag = not self.flag"],
    "self.sizes": ["self.sizes.append(1)", "self.sizes[0] += 1", "self.sizes = [3]"],
    "self, 'extra'": ["{self|Base}.extra = {0.5|1.0}"],
    "self.lazy": ["self.lazy = None"],
    "self.plain": ["self.plain = self.plain.flip(0)", "self.plain.neg_()"],
    "self.average": ["self.average = {self.average.flip(0)|self.cache[0]}"],
    "self.training": ["self.train(not self.training)"],
    "self.weight": [
        "self.weight = nn.Parameter(self.weight.detach().{flip(0)|t()})",
        "self.weight.data = self.weight.data.{flip(0)|t()}",
        "self.weight.requires_grad_(not self.weight.requires_grad)",
    ],
    "self.bias": [
        "self.bias.{data|detach()}.neg_()",
        "self.bias.requires_grad_(not self.bias.requires_grad)",
        "HANDLES.append(self.bias.requires_grad_().register_hook({halve|logger('self.bias')}))",
    ],
}
MODULE_CHANGES = [
    "self.train(not self.training)",
    "HANDLES.append(self.register_forward_hook({scale_output|logger('after self')}))",
    "HANDLES.append(self.register_forward_pre_hook({halve_input|logger('before self')}))",
    "HANDLES.append(self.register_full_backward_hook({negate_gradients|logger('back self')}))",
]
LAYER_CHANGES = ["self = nn.{Tanh()|Identity()}", "self.forward = torch.sin"]
MODEL_CHANGES = [
    "model.train(not model.training)",
    "model.requires_grad_({False|True})",
    "for parameter in model.parameters(): parameter.detach().mul_(0.9)",
    "model.load_state_dict(copy.deepcopy(model.state_dict()), assign={False|True})",
    "HANDLES.append(nn.modules.module.register_module_forward_hook(scale_output))",
    "torch.set_default_dtype(torch.float64)",
]
# The first of each is the likeliest to start with.
SITUATIONS = {
    "mode": ["grad", "no_grad", "inference_mode"],
    "autocast": [False, True],
    "rows": [3, 5, 2, 4],
    "layout": ["contiguous", "transposed", "gaps", "offset"],
    "sharing": ["none", "same", "overlap", "row", "beside"],
    "gradients": ["derived", "leaf", "none"],
    "gate": [(1, 2, 3), (2, 1, 1), (3, 3, 2), (-1, -2, 1), (0, 1, 2), (1, 2, 9)],
    "rate": [0.5, 0.3, 0.1, 0.7, 1, 0.0],
    "count": [2, 1, 3, 0],
}


class Change(NamedTuple):
    source: str


class Call(NamedTuple):
    mode: str
    autocast: bool
    rows: int
    layout: str
    sharing: str
    gradients: str
    gate: tuple
    rate: float
    count: int


class Hook(NamedTuple):
    """Put a hook on an input or a result of the last call. ``pick`` seeds which."""

    target: str
    kind: str
    pick: int


class Overwrite(NamedTuple):
    """Change an input, a result or a parameter of the last call in place."""

    target: str
    pick: int


class Backward(NamedTuple):
    age: int  # how many calls came since
    kind: str
    pick: int


def make_change(generator, program, script):
    modules = [path for path, _ in program.bodies] + program.layers
    read = [
        (path, changes)
        for path, body in program.bodies
        for key, changes in STATE_CHANGES.items()
        if key in body
    ]
    options = [
        (6, read),
        (2, [(path, MODULE_CHANGES) for path in modules]),
        (0.5, [(path, LAYER_CHANGES) for path in program.layers]),
        (2, [("model", MODEL_CHANGES)]),
        (3, [("model", ["remove_hooks()"])] if "HANDLES" in str(script) else []),
    ]
    weights, kinds = zip(*(option for option in options if option[1]), strict=True)
    path, changes = generator.choice(generator.choices(kinds, weights)[0])
    return Change(re.sub(r"\bself\b", path, choose(generator, changes)))


def after_call(generator, call, may_delay):
    """The steps right after a call, and those that wait until after the next."""
    steps, pick = [], generator.randrange(1000)
    if generator.random() < 0.12:
        target = generator.choice(["inputs", "results", "parameters"])
        steps.append(Overwrite(target, pick))
    if call.mode != "grad" or generator.random() < 0.2:
        return steps, []
    if generator.random() < 0.2:
        kind = generator.choice(["halve", "log", "retain_grad"])
        steps.append(Hook(generator.choice(["inputs", "results"]), kind, pick))
    kind = generator.choice(["plain"] * 4 + ["some leaves", "twice", "second", "between results"])
    if may_delay and generator.random() < 0.15:
        return steps, [Backward(1, kind, pick)]
    return [*steps, Backward(0, kind, pick)], []


def make_script(generator, program):
    def vary(call, name):
        others = [value for value in SITUATIONS[name] if value != getattr(call, name)]
        return call._replace(**{name: generator.choice(others)})

    first = Call(*(values[0] for values in SITUATIONS.values()))
    for name in SITUATIONS:
        if generator.random() < {"autocast": 0.04, "gradients": 0.4, "mode": 0.3}.get(name, 0.15):
            first = vary(first, name)
    restless = generator.choice([None] * 7 + ["rate", "count", "gate"])  # varies at every call
    script, delayed, situation = [], [], first
    if generator.random() < 0.3:
        script.append(make_change(generator, program, script))
    for phase, length in enumerate([generator.randint(2, 3), *generator.choices([3, 4], k=3), 1]):
        if phase == 4:  # back to a recording that may have gone stale
            situation = first
        elif phase and generator.random() < 0.55:
            script.append(make_change(generator, program, script))
        elif phase:
            situation = vary(situation, generator.choice([*SITUATIONS, "mode", "gate", "sharing"]))
        for number in range(length):
            call = vary(situation, restless) if restless else situation
            # No backward waits past a change: one through .data leaves eager's own undefined.
            steps, waiting = after_call(generator, call, may_delay=number < length - 1)
            script += [call, *delayed, *steps]
            delayed = waiting
    return script
