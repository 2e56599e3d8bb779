"""``mode="reduce-overhead"``: replays compiled graphs through PyTorch's CUDA graph trees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import _compat
from ..._frontend.description import Description, describe
from ..._frontend.effects import op_name, written_operands
from ..._targets import target_for


@dataclass(frozen=True)
class Capture:
    role: str
    device_index: int
    static_inputs: tuple[int, ...]
    """Inputs whose addresses do not change, so that they are not copied before a replay."""
    mutated_inputs: tuple[int, ...]
    placeholders: Any
    output_count: int
    is_possible: bool

    def wrap(self, run: Callable[[list[Any]], Any], inputs: list[Any]) -> Callable[..., Any]:
        if not self.is_possible:
            return self._tell_trees_then(run)
        return _compat.CAPTURE_IN_TREE.get()(
            lambda args: list(run(args)),
            inputs,
            self.static_inputs,
            device_index=self.device_index,
            is_backward=self.role == "backward",
            is_inference=self.role == "inference",
            stack_traces=[None] * self.output_count,
            placeholders=self.placeholders,
            mutated_input_idxs=self.mutated_inputs,
        )

    def _tell_trees_then(self, run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
        """The trees keep a forward's memory until they hear that its backward has started."""

        def run_backward(args: list[Any]) -> Any:
            manager = _compat.TREE_MANAGER.get()(self.device_index, create_if_none_exists=False)
            if manager is not None:
                manager.set_to_running_backward()
            return run(args)

        return run_backward if self.role == "backward" else run


def prepare(
    module: torch.fx.GraphModule, role: str
) -> tuple[Capture | None, list[tuple[str, str]]]:
    """How to capture a graph, and what stands in the way. Call it before regions are fused."""
    values = [describe(node) for node in module.graph.nodes]
    devices = {value.device for value in values if isinstance(value, Description)}
    gpus = [device for device in devices if target_for(device).has_cuda_graphs]
    if not gpus:
        return None, []
    find_blocker = _compat.FIRST_UNCAPTURABLE.get()
    obstacles = []
    if len(devices) > 1:
        obstacles.append(("CUDA graph", "the graph has tensors on several devices"))
    elif (blocker := find_blocker(module)) is not None:
        obstacles.append(("CUDA graph", f"{op_name(blocker)} cannot be captured"))
    elif any(isinstance(value, torch.SymFloat) for value in values):
        obstacles.append(("CUDA graph", "a float that changes between calls cannot be captured"))

    inputs = module.graph.find_nodes(op="placeholder")
    if role == "backward":
        static = [number for number, node in enumerate(inputs) if "tangents" not in node.name]
    else:
        static = _compat.static_input_indices()
    targets = {target for node in module.graph.nodes for target in written_operands(node)}
    capture = Capture(
        role,
        gpus[0].index,
        tuple(static),
        tuple(number for number, node in enumerate(inputs) if node in targets),
        _compat.PLACEHOLDER_INFO.get()(module.graph),
        len(module.graph.output_node().args[0]),  # type: ignore[arg-type]
        is_possible=not obstacles,
    )
    return capture, obstacles
