"""Prepares a job's model, and measures one step of it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._compat import without_dispatch_modes
from ..._ledger import LEDGER, report
from ..._measure.measurement import Measurement, measure
from ..._measure.recorder import stored
from ..._switch import enable
from ..._values.assumptions import UnknownValueError
from ..._values.tracking import DEFAULT_MAX_KNOWN_ELEMENTS
from ..errors import UsageError, explained, summary_of
from ..inputs import text
from ..inputs.common import Inputs, Maker, how_to_measure, without_cache
from ..inputs.making import input_maker
from ..job import MAX_TOTAL_TOKENS, Job
from ..model import assembly, fsdp
from ..model.config_file import Settings
from ..model.structure import accepted_by, is_diffusers
from .generation import measure_generation

OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer | None]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": torch.optim.SGD,
    "none": lambda _: None,
}


@dataclass(frozen=True)
class Subject:
    """A model that is ready to run at any batch size and length."""

    model: Any
    description: assembly.Description
    job: Job
    make_inputs: Maker
    notes: list[str]


@dataclass(frozen=True)
class Result:
    job: Job
    model: assembly.Description
    measurement: Measurement
    kv_cache_bytes: int | None
    assumptions: list[str]
    notes: list[str]


@contextmanager
def prepared(settings: Settings, job: Job) -> Iterator[Subject]:
    notes: list[str] = []
    with ExitStack() as stack:
        stack.enter_context(enable(like=job.like))
        try:
            yield _prepare(settings, job, stack, notes)
        except UsageError as error:
            error.notes = list(dict.fromkeys([*notes, *error.notes]))
            raise


def _prepare(settings: Settings, job: Job, stack: ExitStack, notes: list[str]) -> Subject:
    with explained("cannot prepare the model"):
        model = assembly.build(settings, job, notes)
        if job.mode == "generate" and (is_diffusers(model) or not model.can_generate()):
            name = type(model).__name__
            raise UsageError(f"{name} cannot generate; use --mode inference or --mode train")
        make_inputs = input_maker(model, job, notes)
        job = replace(job, tokens=text.tokens_for(model, job))
        make_inputs(1, text.tokens_for(model, job))  # What cannot be made up is reported here.
        mesh = stack.enter_context(fsdp.first_rank(job)) if job.gpus > 1 else None
        description = assembly.adapt(model, settings, job, mesh, notes)
    return Subject(model, description, job, make_inputs, notes)


def run(subject: Subject, job: Job) -> Result:
    model, notes, tokens = subject.model, list(subject.notes), text.tokens_for(subject.model, job)
    if job.batch * tokens > MAX_TOTAL_TOKENS:
        raise UsageError(f"--batch times --tokens is absurd: at most {MAX_TOTAL_TOKENS}")
    row = subject.make_inputs(1, tokens)
    length = _longest_row(model, job, row.get("input_ids"))
    if (positions := text.position_limit(model)) and length > positions:
        notes.append(f"{length} tokens exceed the model's {positions} positions")
    # Masks and images must stay known, or a long batch would be measured along another path.
    pixels = job.batch * row["pixel_values"].numel() if job.images and "pixel_values" in row else 0
    limit = max(DEFAULT_MAX_KNOWN_ELEMENTS, 4 * job.batch * max(length, tokens), pixels)
    cache_bytes = None
    with enable(like=job.like, strict=job.strict, max_known_elements=limit):
        LEDGER.clear()
        if job.fsdp > 1:
            model.reshard()  # An earlier forward pass leaves the root's weights gathered.
        try:
            if job.mode == "generate":
                inputs = functools.partial(subject.make_inputs, job.batch)
                with torch.no_grad(), _autocast(job):
                    measurement, cache_bytes = measure_generation(model.eval(), job, inputs, notes)
                if not cache_bytes:
                    notes.append("the model keeps nothing in generate()'s cache")
            else:
                measurement = (_train if job.mode == "train" else _infer)(subject, job, tokens)
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(_failure(subject, job, list(row), error), notes) from error
        assumed = [entry for entry in report().applied if entry.detail.startswith("assumed")]
    assumptions = [f"{entry.subject}: {entry.detail}" for entry in assumed]
    return Result(job, subject.description, measurement, cache_bytes, assumptions, notes)


def _longest_row(model: Any, job: Job, token_ids: torch.Tensor | None) -> int:
    prompt = (job.tokens or 0) if token_ids is None else token_ids.shape[1]
    if job.mode != "generate":
        return prompt
    if model.config.is_encoder_decoder:
        return max(0 if token_ids is None else prompt, job.new_tokens + 1)
    return prompt + job.new_tokens


def _failure(subject: Subject, job: Job, names: list[str], error: Exception) -> str:
    problem = f"{subject.description.architecture} failed in {job.mode} mode ({summary_of(error)})"
    if isinstance(error, UnknownValueError):
        return problem
    return f"{problem}. It was given {', '.join(names)}. {how_to_measure(names[0])}"


def _autocast(job: Job) -> torch.autocast:
    return torch.autocast("meta", job.autocast, enabled=job.autocast is not None)


def _infer(subject: Subject, job: Job, tokens: int) -> Measurement:
    model = subject.model.eval()
    with torch.no_grad(), measure(model) as measurement, _autocast(job):
        model(**subject.make_inputs(job.batch, tokens), **without_cache(model))
    return measurement


def _train(subject: Subject, job: Job, tokens: int) -> Measurement:
    model = subject.model.train()
    if job.checkpointing and is_diffusers(model):
        model.enable_gradient_checkpointing()
    elif job.checkpointing:
        model.gradient_checkpointing_enable()
    model.zero_grad()
    with measure(model) as measurement:
        with _autocast(job):
            loss = _loss(model, subject.make_inputs(job.batch, tokens) | without_cache(model))
        loss.backward()
        # Every step but the first starts with the optimizer's state. What the measurement does
        # not see made, it counts from the start.
        with without_dispatch_modes():
            if optimizer := OPTIMIZERS[job.optimizer](_parameter_groups(model)):
                optimizer.step()
        if optimizer:
            optimizer.step()
    return measurement


def _parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """This rank's part of each parameter that has a gradient, with a group for each mesh.

    DTensor would run the same update on them, after planning it in quadratic time.
    """
    groups: dict[object, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        if parameter.grad is not None:
            local, gradient = stored([parameter.detach(), parameter.grad])
            local.grad = gradient
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append(local)
    return [{"params": parameters} for parameters in groups.values()]


def _loss(model: Any, inputs: Inputs) -> torch.Tensor:
    """A language model's own loss; for other heads, whose labels are small, a mean."""
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if (
        tokens is not None
        and "labels" in accepted_by(model.forward)
        and model.get_output_embeddings()
    ):
        return model(**inputs, labels=tokens).loss
    outputs = model(**inputs)
    outputs = outputs.values() if hasattr(outputs, "values") else outputs
    return next(o for o in outputs if torch.is_tensor(o) and o.requires_grad).float().mean()
