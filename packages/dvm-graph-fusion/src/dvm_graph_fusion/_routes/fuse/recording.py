"""One recorded call: when it applies, and how it is replayed."""

import contextlib
from typing import Any

from ... import _compat
from ..._frontend.effects import op_name
from ..._frontend.rules import RULES, Role
from ..._options import Options
from . import nodes
from .policy import Signature
from .record.guards import Loaded
from .record.varying import Key
from .record.watching import Recorded, Root
from .replay.runner import Miss, OtherBranch, Replay

# A replay's guards cost about as much as two eager ops.
FEWEST_FUSIBLE, FEWEST_OPS = 2, 5


class Recording:
    def __init__(
        self, recorded: Recorded, signature: Signature, numbers: dict[Key, str], options: Options
    ) -> None:
        self.guards, self.template, self.arithmetic = (
            recorded.guards,
            recorded.template,
            recorded.arithmetic,
        )
        self.signature, self.numbers = signature, numbers
        self.hits = self.misses = 0
        self.used_at = 0
        self._constants = list(recorded.constants.values())
        inputs = [*recorded.inputs, *recorded.constants, *recorded.numbers]
        self._replay = Replay(recorded.graph, inputs, options)
        self.has_branches = bool(self._replay.cut.checked) or self.arithmetic is not None
        """Another recording may fit a call that passes its guards."""

    @property
    def pays(self) -> bool:
        work = [node for node in self._replay.cut.work if nodes.viewed(node) is None]
        rules = [RULES.get(op_name(node)) for node in work if op_name(node) != "getitem"]
        fusible = [rule for rule in rules if rule and rule.role == Role.WORK]
        return len(fusible) >= FEWEST_FUSIBLE or len(rules) >= FEWEST_OPS

    def replay(self, root: Root, loaded: Loaded) -> Any:
        """``loaded`` is what the guards gave. Raises ``Miss``."""
        tensors, others = loaded
        values = [*tensors, *self._constants]
        if self.arithmetic is not None:
            numbers = self.arithmetic.compute(root[1], root[2])
            if numbers is None:
                raise OtherBranch("arithmetic on a number went otherwise")
            values += numbers
        if not _compat.FUNCTION_MODES.size():
            return self.template.build(others, self._replay(values))
        with _compat.without_torch_functions():  # The recorded ops name their devices.
            return self.template.build(others, self._replay(values))

    def prepare(self, root: Root) -> None:
        """Compiles it now, so that ``report()`` has its regions and their kernels."""
        loaded = self.guards.match(root)
        if self._replay.has_effects or loaded is None:
            self._replay.prepare()
            return
        with contextlib.suppress(Miss):
            self.replay(root, loaded)
