"""Runs an architecture fused and unfused, compares every call, and counts the ATen calls saved.

``python architectures.py [names]`` prints the table for the docs.
"""

import functools
import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from aten_calls import Calls, count_calls
from tiny_models import ARCHITECTURES, DIFFUSERS, batch_for, tiny_model
from twins import (
    WARM_CALLS,
    assert_gradients_match,
    assert_matches,
    generator_states,
    gradients,
    seed,
    twins,
)

import dvm_graph_fusion as dvm

MODES = ("inference", "training")
GOAL = 0.8


class Measurement(NamedTuple):
    """Of the last call."""

    eager: Calls
    fused: Calls
    replayed_whole: bool
    reasons: Counter

    @property
    def share_removed(self):
        return 1 - self.fused.ops.total() / self.eager.ops.total()

    @property
    def explanation(self):
        """The commonest reason for not replaying, and the commonest ops that are left."""
        left = ", ".join(f"`{op}` x{count}" for op, count in self.fused.ops.most_common(3))
        reasons = [reason for reason, _ in self.reasons.most_common(1)]
        return "; ".join([*reasons, f"left: {left}"] if left else reasons)


def infer(model, batch):
    with torch.no_grad():
        return model(**batch)


def train(model, batch):
    output = model(**batch)
    output.loss.backward()
    return output


def train_denoiser(model, batch):
    """diffusers' models have no loss of their own."""
    noise = batch.pop("labels")
    output = model(**batch)
    torch.nn.functional.mse_loss(output.sample, noise).backward()
    return output


def run_call(name, model, number, device):
    """The output, the state left behind, and for the last call its count."""
    seed(number)
    model.zero_grad()
    with torch.no_grad():  # A replay must not keep old weights.
        torch._foreach_mul_(list(model.parameters()), 0.99)
    step = (train_denoiser if name in DIFFUSERS else train) if model.training else infer
    call = functools.partial(step, model, batch_for(name, device, model.training))
    output, calls = count_calls(call) if number == WARM_CALLS else (call(), None)
    state = {"buffers": dict(model.named_buffers()), "generators": generator_states(device)}
    return {"output": output, **state}, calls


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def compare(name, mode, device="cpu"):
    """Asserts that every call matches eager's, and measures the last."""
    seed(0)
    fused, eager = twins(tiny_model(name, device).train(mode == "training"))
    for number in range(WARM_CALLS + 1):
        dvm.report(clear=True)
        expected, eager_calls = run_call(name, eager, number, device)
        actual, fused_calls = run_call(name, fused, number, device)
        assert_matches(actual, expected, f"call {number}")
        if mode == "training":
            assert_gradients_match(gradients(fused), gradients(eager), f"call {number}/gradients")
    callables, reasons = dvm.report().callables, Counter()
    for entry in callables:
        for reason in entry.reasons:
            reasons[f"{reason.detail} ({Path(reason.subject).name})"] += reason.count
    whole = any(entry.replayed for entry in callables if entry.name == type(eager).__name__)
    return Measurement(eager_calls, fused_calls, whole, reasons)


def table_row(name):
    """The cells, and the modes that reach the goal."""
    shares, whole, notes, reached = [], [], [], []
    for mode in MODES:
        try:
            result = compare(name, mode)
        except Exception as error:
            traceback.print_exc()
            shares.append("failed")
            notes.append(f"{mode}: {type(error).__name__}: {' '.join(str(error).split())[:120]}")
            continue
        before, regions = result.eager.ops.total(), result.fused.regions
        shares.append(f"{result.share_removed:.0%} of {before}, {regions} regions")
        if result.replayed_whole:
            whole.append(mode)
        if result.share_removed >= GOAL:
            reached.append(mode)
        if result.share_removed < GOAL or not result.replayed_whole:
            notes.append(f"{mode}: {result.explanation}")
    replayed = "yes" if len(whole) == len(MODES) else "".join(whole) or "no"
    return [name, ARCHITECTURES[name].family, *shares, replayed, ". ".join(notes)], reached


def print_table(names):
    print("| Model | Family | Removed in inference | In training | Replayed whole | Why not more |")
    print("|---|---|---|---|---|---|")
    totals = Counter()
    for name in names:
        cells, reached = table_row(name)
        totals.update(reached)
        print("|", " | ".join(cell.replace("|", r"\|") for cell in cells), "|", flush=True)
    counts = " and ".join(f"{totals[mode]} in {mode}" for mode in MODES)
    print(f"\nOf {len(names)} models, {counts} lose {GOAL:.0%} of these calls.")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ARCHITECTURES):
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(ARCHITECTURES)}")
    transformers.logging.set_verbosity_error()
    print_table(sys.argv[1:] or list(ARCHITECTURES))
