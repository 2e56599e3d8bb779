"""What every kind of input shares."""

from collections.abc import Callable
from typing import Any

import torch

from ..errors import UsageError
from ..model.structure import accepted_by

Inputs = dict[str, Any]
Maker = Callable[[int, int], Inputs]
"""Makes the inputs for a batch size and a number of tokens."""


def samples(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Their values are known, since some models look for images that are only padding."""
    return torch.ones(shape, dtype=dtype, device="meta")


def without_cache(model: Any) -> Inputs:
    accepted = accepted_by(model.forward).keys()
    takes_cache = "kwargs" in accepted and not accepted.isdisjoint({"past_key_values", "cache"})
    return {"use_cache": False} if takes_cache or "use_cache" in accepted else {}


def how_to_measure(name: str) -> str:
    return (
        "For inputs of your own, build the model under `with torch.device('meta')`, and then: "
        f"`with torch_meta_patches.measure(model) as cost: model({name}=x.to('meta'), ...)`"
    )


def cannot_make(model: Any, name: str, cause: str = "") -> UsageError:
    problem = f"cannot make up the input {name!r} of {type(model).__name__}"
    return UsageError(f"{problem}{f' ({cause})' if cause else ''}. {how_to_measure(name)}")
