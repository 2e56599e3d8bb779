"""Write down what a caller can see after a call, and compare two such records."""

import dataclasses
from typing import NamedTuple

import torch


class Seen(NamedTuple):
    """Facts must be equal; numbers may differ by rounding."""

    facts: dict
    numbers: torch.Tensor | None = None


def walk(tree, path):
    """Every container and leaf, with its path."""
    yield path, tree
    if dataclasses.is_dataclass(tree):
        tree = vars(tree)
    if isinstance(tree, tuple | list):
        tree = dict(enumerate(tree))
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from walk(item, f"{path}[{key!r}]")


def tensors_in(tree):
    return [item for _, item in walk(tree, "") if isinstance(item, torch.Tensor)]


def observe(layouts=True, **trees):
    """A record by path. ``layouts`` adds strides, and which tensors are or alias which."""
    record, objects, storages = {}, {}, {}
    for path, item in (pair for name, tree in trees.items() for pair in walk(tree, name)):
        facts, numbers = {"type": type(item).__name__}, None
        if isinstance(item, torch.Tensor):
            numbers = item.detach().clone()
            facts |= {"dtype": item.dtype, "shape": item.shape, "requires_grad": item.requires_grad}
            if layouts:
                storage, offset = item.untyped_storage()._cdata, item.storage_offset()
                owner, start = storages.setdefault(storage, (path, offset))
                facts |= {
                    "strides": [s for s, n in zip(item.stride(), item.shape, strict=True) if n > 1],
                    "is_inference": item.is_inference(),
                    "identity": objects.setdefault(id(item), path),
                    "memory": (owner, offset - start),
                }
        elif isinstance(item, float):
            numbers = torch.tensor(item, dtype=torch.float64)
        elif isinstance(item, dict):
            facts["keys"] = list(item)
        elif isinstance(item, tuple | list):
            facts["length"] = len(item)
        elif not dataclasses.is_dataclass(item):
            facts["value"] = item
        record[path] = Seen(facts, numbers)
    return record


def difference(actual, expected, tolerance):
    """The first difference between two records, in words, or None."""
    for path, eager in expected.items():
        if path not in actual:
            return f"{path} is missing"
        if actual[path].facts != eager.facts:
            ours, theirs = actual[path].facts, eager.facts
            name = next(name for name in theirs if ours.get(name) != theirs[name])
            if name == "type":
                return f"{path} is {ours}, and in eager {theirs}"
            return f"{path}: {name} is {ours[name]}, and in eager {theirs[name]}"
    if extra := [path for path in actual if path not in expected]:
        return f"{extra[0]} is not there in eager"
    bound = None
    for path, (_, eager) in expected.items():
        if eager is None or torch.equal(ours := actual[path].numbers, eager):
            continue
        if not eager.is_floating_point():
            return f"{path}: {int((ours != eager).sum())} of {eager.numel()} elements differ"
        ours, eager = ours.double(), eager.double()
        bound = bound or tolerance * magnitude(expected)
        if not torch.allclose(ours, eager, rtol=0, atol=bound, equal_nan=True):
            return f"{path} is off by {(ours - eager).abs().max():.3g}, over {bound:.3g}"
    return None


def magnitude(record):
    """Sums cancel, so a rounding error goes with the largest number around, not with its own."""
    floats = [n for _, n in record.values() if n is not None and n.is_floating_point()]
    return max([1.0, *(float(n.nan_to_num(0, 0, 0).abs().max()) for n in floats if n.numel())])
