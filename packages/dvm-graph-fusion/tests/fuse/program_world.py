"""One instance of a generated program, which plays the steps of a script."""

import contextlib
import linecache
import random
from pathlib import Path
from typing import NamedTuple

import torch
from fuse_outcomes import observe, tensors_in
from program_script import Backward, Call, Change, Hook, Overwrite
from program_source import PARAMETERS

PRELUDE_FILE = Path(__file__).with_name("program_prelude.py")
PRELUDE = compile(PRELUDE_FILE.read_text(), str(PRELUDE_FILE), "exec")
FILE = "generated_program.py"
MODES = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}
LAYOUTS = {
    "contiguous": lambda memory, rows: memory[: rows * 4].view(rows, 4),
    "transposed": lambda memory, rows: memory[: rows * 4].view(4, rows).t(),
    "gaps": lambda memory, rows: memory.view(rows, 8)[:, ::2],
    "offset": lambda memory, rows: memory[3 : rows * 4 + 3].view(rows, 4),
}


class Made(NamedTuple):
    """The tensors of one call."""

    inputs: list
    leaves: list  # of the inputs
    parameters: list
    results: list


def make_inputs(call, generator):
    """The arguments ``x`` and ``b``, and the leaves that they come from."""
    leaves = []

    def matrix(rows):
        memory = torch.randn(rows * 8, generator=generator, dtype=torch.float32)
        if call.gradients == "derived":
            leaves.append(memory.requires_grad_())
            memory = memory.clone()
        tensor = LAYOUTS[call.layout](memory, rows)
        if call.gradients == "leaf":
            leaves.append(tensor := tensor.detach().requires_grad_())
        return tensor

    if call.sharing in ("overlap", "beside"):
        start = 1 if call.sharing == "overlap" else call.rows
        both = matrix(start + call.rows)
        return both[: call.rows], both[start:], leaves
    x = matrix(call.rows)
    if call.sharing == "none":
        return x, matrix(call.rows), leaves
    return x, (x if call.sharing == "same" else x[1]), leaves


def some(chooser, items):
    return chooser.sample(items, chooser.randint(1, len(items)))


def loss_of(tensors):
    """A sum with uneven weights: a plain one hides the gradient of a norm or a softmax."""
    weights = [torch.arange(t.numel(), dtype=torch.float32).cos().view(t.shape) for t in tensors]
    return sum((tensor * weight).sum() for tensor, weight in zip(tensors, weights, strict=True))


class World:
    def __init__(self, program, seed, fuse):
        torch.manual_seed(seed)
        self.data = torch.Generator().manual_seed(seed + 1)
        self.names = {"__name__": "generated_program"}
        self.calls, self.retaining, self.error = [], [], None
        source = f"{program.source}\n\ndef call({PARAMETERS}):\n    return {program.call}\n"
        linecache.cache[FILE] = (len(source), None, source.splitlines(keepends=True), FILE)
        exec(PRELUDE, self.names)
        exec(compile(source, FILE, "exec"), self.names)
        for name in program.fused:
            self.names[name] = fuse(self.names[name])

    def close(self):
        """Undo the changes that reach beyond this world."""
        self.names["remove_hooks"]()
        torch.set_default_dtype(torch.float32)

    def play(self, step):
        """Take a step, and return a record of everything that can be seen after it."""
        actions = {
            Change: self.change,
            Call: self.call,
            Hook: self.hook,
            Overwrite: self.overwrite,
            Backward: self.backward,
        }
        outcome = self.error = None
        try:
            outcome = actions[type(step)](step)
        except Exception as error:
            self.error = error
        log = self.names["LOG"].copy()
        self.names["LOG"].clear()
        record = observe(error=type(self.error).__name__, settings=self.settings())
        if not isinstance(step, Backward):
            record |= observe(**self.tensors(), result=outcome)
            return record | observe(layouts=False, log=log)
        gradients = self.take_gradients(self.calls[-1 - step.age])
        if self.error:  # how far it got depends on the order of autograd's nodes
            return record
        log.sort(key=lambda entry: entry[0])  # as does the order of different hooks
        return record | observe(layouts=False, gradients=outcome, grad=gradients, log=log)

    def settings(self):
        return {
            "random state": torch.get_rng_state(),
            "grad mode": torch.is_grad_enabled(),
            "autocast": torch.is_autocast_enabled("cpu"),
            "globals": (self.names["CALLS"], self.names["LEVEL"].get()),
        }

    def tensors(self):
        """What a result may alias, and what a call may change."""
        model = self.names["model"]
        state = dict([*model.named_parameters(), *model.named_buffers()])
        for path, module in model.named_modules(prefix="model"):
            if isinstance(module, self.names["Base"]):
                state[path] = (module.calls, module.flag, module.lazy, module.last)
        return {
            "state": state,
            "inputs": [made.inputs for made in self.calls[-1:]],
            "earlier": [made.results for made in self.calls[-2:-1]],
            "results": [made.results for made in self.calls[-1:]],
        }

    def change(self, step):
        exec(step.source, self.names)

    def call(self, step):
        x, b, leaves = make_inputs(step, self.data)
        gate = torch.tensor(step.gate)
        made = Made([x, b, gate], leaves, list(self.names["model"].parameters()), [])
        self.calls.append(made)
        autocast = torch.autocast("cpu") if step.autocast else contextlib.nullcontext()
        with MODES[step.mode](), autocast:
            result = self.names["call"](x, b, gate, step.rate, step.count)
        made.results.extend(tensors_in(result))
        return result

    def hook(self, step):
        tensors = [t for t in getattr(self.calls[-1], step.target) if t.requires_grad]
        if not tensors:
            return
        tensor = random.Random(step.pick).choice(tensors)
        # Renew it now: eager's register_hook crashes on a view whose base was written since.
        _ = tensor.grad_fn
        if step.kind == "retain_grad":
            tensor.retain_grad()
            self.retaining.append(tensor)
        else:
            logger = self.names["logger"](f"{step.target} of call {len(self.calls)}")
            tensor.register_hook(logger if step.kind == "log" else self.names["halve"])

    def overwrite(self, step):
        tensors = [t for t in getattr(self.calls[-1], step.target) if t.is_floating_point()]
        if tensors:
            tensor = random.Random(step.pick).choice(tensors)
            with torch.set_grad_enabled(step.target == "results" and not tensor.is_leaf):
                tensor.mul_(-0.5)

    def backward(self, step):
        made, chooser = self.calls[-1 - step.age], random.Random(step.pick)
        results = [tensor for tensor in made.results if tensor.requires_grad]
        leaves = [tensor for tensor in made.leaves + made.parameters if tensor.requires_grad]
        if not results or not leaves:
            return None
        loss = loss_of(some(chooser, results))
        if step.kind == "plain":
            return loss.backward()
        if step.kind == "twice":
            loss.backward(retain_graph=True)
            return loss_of(some(chooser, results)).backward()
        if step.kind == "second":
            slopes = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
            if curved := [slope for slope in slopes if slope is not None and slope.requires_grad]:
                loss_of(curved).backward()
            return slopes
        targets = results if step.kind == "between results" else some(chooser, leaves)
        return torch.autograd.grad(loss, targets, allow_unused=True)

    def take_gradients(self, made):
        holders = {"leaves": made.leaves, "parameters": made.parameters, "retained": self.retaining}
        gradients = {name: [t.grad for t in tensors] for name, tensors in holders.items()}
        for tensor in tensors_in(holders):
            tensor.grad = None
        return gradients
