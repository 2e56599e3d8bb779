"""Runs a recording's segments on the tensors of a later call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .... import _compat
from ...._frontend import effects
from ...._frontend.channels_last import use_channels_last
from ...._ledger import LEDGER
from ...._options import Options
from ... import overlap
from .. import nodes
from ..collector import collector_paused
from ..errors import UnreplayableError, explain
from ..record.guards import picker
from .autograd_node import Differentiable
from .backward import OpError, joint_graph
from .deferred_writes import defer_writes
from .generators import Generators
from .segment_code import Run, fused_code, plain_code, results_of
from .segments import Cut, Segment


class Miss(Exception):
    """The call must run eagerly after all. Nothing has been changed."""


class OtherBranch(Miss):
    """Another recording may fit it."""


class Replay:
    def __init__(self, graph: Graph, inputs: Sequence[Node], options: Options) -> None:
        self.cut = cut = Cut(graph)
        self.options = options
        slots = {node: slot for slot, node in enumerate(inputs)}
        last_user = {node: segment for segment in cut.segments for node in segment.inputs}
        self.steps = []
        for segment in cut.segments:
            slots.update({node: len(slots) + n for n, node in enumerate(segment.outputs)})
            dying = [n for n in segment.inputs if last_user[n] is segment and n not in cut.outputs]
            dying = [node for node in dying if node.op != "placeholder"]
            taken = picker([slots[node] for node in segment.inputs])
            expected = segment.read and segment.read.meta["read"]
            self.steps.append(_Step(segment, taken, [slots[node] for node in dying], expected))
        self.results = picker([slots[node] for node in cut.outputs])
        self.written = {slots[node] for node in cut.written}
        self.unversioned = [slots[node] for node in cut.written if node.meta.get("is_unversioned")]
        self.generators = Generators(cut.work)
        # A GPU reports most errors too late for anybody to run the call again.
        is_rewindable = all(device.type == "cpu" for device in self.generators.devices)
        self.can_run_again = cut.may_fail and is_rewindable and not cut.direct
        if not self.can_run_again and any("is_caught" in node.meta for node in cut.work):
            raise UnreplayableError(
                "it may catch an op's error, after effects that cannot be undone"
            )
        is_bare = not (torch.is_grad_enabled() or _compat.is_any_autocast_on())  # Both are guarded.
        is_bare &= not any(node.meta["grad_mode"] for node in cut.work)
        self.is_simple = is_bare and not (cut.may_fail or cut.written or cut.checked)
        """It only runs its code, and then perhaps makes the views that it returns."""
        self._is_compiled = False
        self.overlaps: Callable[[Sequence[Any]], bool] | None = None

    @property
    def has_effects(self) -> bool:
        return bool(self.written or self.generators.devices)

    def prepare(self) -> None:
        """Compiles what needs no example."""
        for step in self.steps:
            if not step.segment.differentiable:
                step.run = self._compile(step.segment, [])

    def __call__(self, values: list[Any]) -> Sequence[torch.Tensor]:
        if self._is_compiled and self.is_simple:  # as for a small part of a model
            for step in self.steps:
                values += step.run(list(step.taken(values)))  # type: ignore[misc]
            return self.results(values)
        if self.written:
            self.overlaps = self.overlaps or overlap.overlap_check(values, self.written)
            if self.overlaps(values):
                raise Miss(overlap.REASON)
            for slot in self.unversioned:
                values[slot] = values[slot].data
        states = self.generators.states() if self.can_run_again else ()
        was_enabled, done = torch.is_grad_enabled(), 0
        try:
            with _compat.without_autocast():
                for done, step in enumerate(self.steps):  # noqa: B007
                    self._run(step, values)
        except Miss:
            raise
        except Exception as error:
            if not (self.can_run_again or done < self.cut.checked):
                raise
            if states:
                self.generators.restore(states)
            raise Miss(f"an op raised {type(error).__name__}") from None
        finally:
            _compat.set_grad_enabled(was_enabled)
        self._is_compiled = self._is_compiled or all(step.run for step in self.steps)
        return self.results(values)

    def _run(self, step: "_Step", values: list[Any]) -> None:
        inputs = list(step.taken(values))
        for slot in step.dying:
            values[slot] = None
        _compat.set_grad_enabled(False)
        run = step.run
        if run is None:
            try:
                with collector_paused():  # It would look through the whole heap several times.
                    run = step.run = self._compile(step.segment, inputs)
            except OpError:  # These values raise it again, in their turn.
                run = plain_code(step.segment)
        values += run(inputs)
        if step.expected is not None and repr(values.pop()) != step.expected:
            raise OtherBranch("Python reads a tensor's value, which was another")

    def _compile(self, segment: Segment, inputs: list[Any]) -> Run:
        if segment.is_plain:
            return plain_code(segment)
        try:
            if not segment.differentiable:
                return self._without_gradients(segment)
            joint = joint_graph(segment, inputs)
            if joint.spoiled:
                return plain_code(segment, joint.spoiled)
            return Differentiable(segment, joint, self.options)
        except torch.OutOfMemoryError:
            LEDGER.declined("fuse", "there was too little memory to record a backward")
        except UnreplayableError as reason:
            LEDGER.declined("fuse", f"a part of a call is not fused: {reason}")
        except OpError:
            raise
        except Exception as error:
            LEDGER.declined("fuse", explain(error))
        return plain_code(segment)

    def _without_gradients(self, segment: Segment) -> Run:
        graph, copies = nodes.subgraph(segment.inputs, segment.nodes)
        graph.output([copies[node] for node in results_of(segment)])
        writes = any(effects.writes(n.target) and "commit" not in n.meta for n in segment.nodes)
        if self.options.channels_last is not False and not writes:
            use_channels_last(graph, everywhere=bool(self.options.channels_last))
        defer_writes(graph, self.options)
        return functools.partial(_without_views, fused_code(graph, self.options))


class _Step:
    def __init__(
        self, segment: Segment, taken: Callable[..., Any], dying: list[int], expected: str | None
    ) -> None:
        self.segment, self.taken, self.dying, self.expected = segment, taken, dying, expected
        self.run: Run | None = None


def _without_views(run: Run, inputs: list[Any]) -> list[torch.Tensor]:
    """A result may have taken a dead view's memory, and autograd restricts writes to views."""
    return [x.detach() if _compat.is_view(x) else x for x in run(inputs)]
