"""The constants of all frozen graphs: one for each recipe, kept in step with the weights."""

import threading
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from .._ledger import DeclinedError
from .constant import Constant
from .lending import lend, refill
from .memory import LENT
from .model_tensor import HeldError, Weight
from .recipes import Recipe, evaluate, real_tensors

# The holder may be a write in another thread, which is soon over.
MAX_REFUSALS = 100


class Store:
    """Holds nothing itself. A constant lives as long as some graph's watch holds it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.generation = 0
        """Moves before any mark is set, so that no graph takes a new mark for an old one."""
        self._weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self._constants: weakref.WeakKeyDictionary[Recipe, weakref.ref[Constant]] = (
            weakref.WeakKeyDictionary()
        )

    def adopt(self, tensors: Iterable[torch.Tensor]) -> list[Constant | str]:
        """For each plain tensor, a constant that is a view of it, or why it cannot be watched."""
        with self.lock, real_tensors():
            self.generation += 1
            # All are registered first, because those that share a storage move together.
            weights = [self._weight_of(tensor) for tensor in tensors]
            results = [self._start_watching(weight) for weight in weights]
            self.catch_up(weights)
            return results

    def _weight_of(self, tensor: torch.Tensor) -> Weight:
        weight = self._weights.get(id(tensor))
        if weight is not None and weight.tensor() is tensor:
            self.catch_up([weight])
            if not weight.is_lost:
                return weight
        weight = self._weights[id(tensor)] = Weight(tensor, self._on_deletion)
        return weight

    def _start_watching(self, weight: Weight) -> Constant | str:
        self.catch_up([weight])
        memory = weight.memory
        if copied := next((other for other in memory.weights if other.is_copied), None):
            self.catch_up([copied])  # Setting the mark ourselves would hide a write from it.
            if not weight.is_copied:
                weight.note_version()
        elif not memory.is_lent:
            try:
                weight.watch()
            except DeclinedError as reason:
                return str(reason)
            if weight.memory is not memory:
                self._recompute(weight.constants)
        return self.constants([weight], {})[weight]

    def find(self, recipe: Recipe) -> Constant | None:
        reference = self._constants.get(recipe)
        constant = reference() if reference else None
        return None if constant is None or constant.failure else constant

    def constants(
        self, recipes: Collection[Recipe], known: Mapping[Recipe, Any]
    ) -> dict[Recipe, Constant]:
        """The constants that exist already, and new ones for the other recipes."""
        with self.lock, real_tensors():
            found = {recipe: constant for recipe in recipes if (constant := self.find(recipe))}
            for recipe, value in evaluate(set(recipes) - set(found), known):
                found[recipe] = Constant(recipe, value)
                self._constants[recipe] = weakref.ref(found[recipe])
            return found

    def catch_up(self, weights: Collection[Weight]) -> bool:
        """Bring up to date every constant of those that have changed. Return whether any had."""
        with self.lock:
            changed = _changed_among([weight for weight in weights if not weight.is_lost])
            if not changed:
                return False
            self.generation += 1
            with real_tensors():
                self._recompute(self._take_note(changed))
            return True

    def _take_note(self, changed: Collection[Weight]) -> set[Constant]:
        """Watch the weights anew before they are read, and return their stale constants."""
        stale: set[Constant] = set()
        for weight in changed:
            value = weight.value
            try:
                if weight.has_moved():
                    weight.follow()
                    # The move may be into a storage whose mark other weights rely on.
                    self.catch_up(set(weight.memory.weights) - set(changed))
                if weight.is_copied and weight.was_written():
                    weight.watch()
            except HeldError as error:
                weight.refusals += 1
                if weight.refusals > MAX_REFUSALS:
                    vars(weight.memory.storage).pop(LENT, None)  # so that it is not frozen again
                    self._lose(weight, str(error))
            except Exception as error:
                self._lose(weight, str(error))
            has_moved = weight.value is not value
            stale.update(c for c in weight.constants if has_moved or c.copies(weight))
        return stale

    def _recompute(self, stale: Iterable[Constant]) -> None:
        pending = {constant.recipe: constant for constant in stale if not constant.failure}
        lent = [constant for constant in pending.values() if constant.is_lent]
        devices = {constant.tensor.device for constant in pending.values()}
        try:
            for constant in lent:
                if constant.places and refill(constant):
                    del pending[constant.recipe]
            for recipe, value in evaluate(list(pending)):
                pending[recipe].update(value)
                del pending[recipe]
        except BaseException as error:  # such as a lack of memory, or an interrupt, half way
            self.discard(pending.values(), str(error))
            if not isinstance(error, Exception):
                raise
        for constant in lent:
            self.lend(constant)
        for device in devices:
            if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(device).synchronize()  # for callers on other streams

    def lend(self, constant: Constant) -> None:
        """Have the weights that were merged into the constant use its memory, if they can."""
        with self.lock, real_tensors():
            if constant.failure or not any(map(constant.copies, constant.weights)):
                return
            self.generation += 1
            constant.is_lent = True
            views = {view for weight in lend(constant) for view in weight.constants}
            self._recompute(views - {constant})

    def rest(self, weights: Collection[Weight]) -> None:
        """After a compile, take the mark from the storages of which nothing was copied."""
        with self.lock:
            for memory in {weight.memory for weight in weights}:
                if not any(weight.is_copied for weight in memory.weights):
                    memory.unmark()

    def discard(self, constants: Iterable[Constant], reason: str) -> None:
        """End the graphs that read these constants."""
        for constant in list(constants):
            constant.failure = reason
            for watch in list(constant.watches):
                watch.expire(reason)

    def _lose(self, weight: Weight, reason: str) -> None:
        weight.is_lost = True
        weight.memory.weights.discard(weight)
        self.discard(weight.constants, reason)

    def _on_deletion(self, weight: Weight) -> None:
        weight.is_lost = True
        self.discard(weight.constants, "a weight has been deleted")

    def bytes_held(self) -> int:
        with self.lock, real_tensors():
            constants = (reference() for reference in list(self._constants.values()))
            parts = (constant.own_memory() for constant in constants if constant)
            return sum({key: size for part in parts for key, size in part.items()}.values())


def _changed_among(weights: Collection[Weight]) -> set[Weight]:
    moved = {weight for weight in weights if weight.has_moved()}
    # Only a storage's copied weights are watched, but any of them may speak for the rest.
    copied = [weight for weight in weights if weight.is_copied]
    written = {weight.memory for weight in copied if weight.was_written()}
    written |= {m for m in {weight.memory for weight in copied} if m.writers.has_one_finished()}
    siblings = {weight for memory in written for weight in memory.weights if not weight.is_lost}
    return moved | siblings


STORE = Store()
