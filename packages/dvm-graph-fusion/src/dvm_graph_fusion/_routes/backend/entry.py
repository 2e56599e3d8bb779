"""The backend that Dynamo calls, and the graphs that it compiles."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ... import _compat, _report
from ..._frontend.channels_last import use_channels_last
from ..._frontend.foreach import expand_lists
from ..._frontend.pooling_offsets import use_pooling_offsets
from ..._frontend.rewrite import fuse_graph
from ..._options import Options
from ..._shared.life_cycle import check_choice
from ..._shared.passes import package_digest
from ..._targets import target_for
from ..._targets.extension import native
from ..defaults import checked_options, current_options
from ..graph_function import add_region_call, generate, resolve_negation
from . import reduce_overhead
from .aot_autograd import cache_bypass, compile_with_aot_autograd
from .logits import save_narrow_logits

MODES = ("default", "reduce-overhead")


class CompiledGraph(_compat.OUTPUT_CODE.get()):  # type: ignore[misc]
    """A forward, backward or inference graph, in the form that AOTAutograd's cache stores."""

    def __init__(
        self, module: torch.fx.GraphModule, options: Options, role: str, use_cudagraphs: bool
    ) -> None:
        self._boxed_call = True  # on the instance, where functools.wraps finds it
        self.capture, obstacles = (
            reduce_overhead.prepare(module, role) if use_cudagraphs else (None, [])
        )
        expand_lists(module.graph, options.deny)
        self.declined = fuse_graph(module.graph, options, add_region_call, donate=True).declined
        self.declined += obstacles
        self.is_backward = role == "backward"
        if not self.is_backward:  # AOTAutograd counts the writes to inputs by itself.
            for node in module.graph.find_nodes(
                op="call_function", target=torch.ops.aten.copy_.default
            ):
                node.meta["is_counted"] = node.all_input_nodes[0].op == "placeholder"
        self.source = generate(module.graph, module, inputs_are_guarded=not self.is_backward)
        self._run: Callable[[list[Any]], Any] | None = None
        self.post_compile()

    def __call__(self, inputs: list[Any]) -> Any:
        if self._run is None:
            run = self.source.load()
            if not all(_compat.is_plain_tensor(x) for x in inputs if isinstance(x, torch.Tensor)):
                run = functools.partial(_run_on_plain_tensors, run)
            self._run = self.capture.wrap(run, inputs) if self.capture else run
        return self._run(resolve_negation(inputs) if self.is_backward else inputs)

    def prepare_for_serialization(self) -> None:
        self._run = None
        if any(isinstance(value, torch.nn.Module) for _, value in self.source.constants):
            raise cache_bypass("the graph has subgraphs")

    def post_compile(self, *context: Any) -> None:
        """Also called when the graph comes from the cache."""
        _report.record(self.source.regions, self.declined)


def _run_on_plain_tensors(run: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """Dynamo has traced the subclass's ``__torch_function__`` already, so it must not run again."""
    with _compat.without_tensor_modes(), _compat.without_subclass_functions():
        inputs[:] = [
            x.as_subclass(torch.Tensor) if isinstance(x, torch.Tensor) else x for x in inputs
        ]
    return run(inputs)


def _choose_layouts(graph: torch.fx.Graph, options: Options) -> None:
    if options.channels_last is not False:
        use_channels_last(graph, everywhere=bool(options.channels_last))


def _prepare_joint_graph(options: Options, graph: torch.fx.Graph) -> None:
    # Autograd detaches the results that it saves, which keeps them from being recomputed instead.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if not any(user.op == "output" for user in node.users):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
    _choose_layouts(graph, options)
    use_pooling_offsets(graph, options.deny)
    save_narrow_logits(graph, options.deny)


class Backend:
    compiler_name = "dvm"

    def __call__(
        self,
        module: torch.fx.GraphModule,
        inputs: Sequence[Any],
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        check_choice("mode", mode, MODES)
        chosen = checked_options({**vars(current_options()), **(options or {})})
        use_cudagraphs = mode == "reduce-overhead"
        native()
        for device in {value.device for value in inputs if isinstance(value, torch.Tensor)}:
            target_for(device).prefetch()

        def compile_graph(role: str, graph: torch.fx.GraphModule, _: Any) -> CompiledGraph:
            if role == "inference":
                _choose_layouts(graph.graph, chosen)
            return CompiledGraph(graph, chosen, role, use_cudagraphs)

        compilers = {
            "fw_compiler": functools.partial(compile_graph, "forward"),
            "bw_compiler": functools.partial(compile_graph, "backward"),
            "inference_compiler": functools.partial(compile_graph, "inference"),
        }
        tag = f"dvm:{package_digest()}:{mode}:{chosen!r}"
        prepare = functools.partial(_prepare_joint_graph, chosen)
        return compile_with_aot_autograd(module, inputs, compilers, prepare, tag, use_cudagraphs)

    def reset(self) -> None:
        """Called by ``torch.compiler.reset()``."""
        _compat.reset_cuda_graph_trees()


backend = Backend()
