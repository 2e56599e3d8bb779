"""A graph being frozen: its constants with their recipes, and the edits that passes share."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .. import _compat
from .._options import LEDGER, DeclinedError, Options
from .._weights.recipes import Recipe, Source, evaluate


def value_of(node: Any) -> Any:
    """The fake value of a node."""
    return node.meta.get("val")


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


class FrozenGraph:
    def __init__(self, gm: GraphModule, example_inputs: Sequence[Any], options: Options) -> None:
        self.gm, self.graph, self.options = gm, gm.graph, options
        self._example_inputs = example_inputs
        self.fake_mode = _compat.propagate_fakes(gm, example_inputs)
        self.sources: list[Source] = []
        self.recipes: dict[Node, Recipe] = {}
        """Constant nodes: the ``get_attr`` ones, and small tensors that the graph builds itself."""
        self.reproducible = True
        """False once a foreign pattern has fired, since it may have read the weights' values."""
        self._nodes: dict[Recipe, Node] = {}
        self._values: dict[Recipe, torch.Tensor] = {}
        self._derived: dict[tuple[Any, str], Recipe] = {}
        self._declined: dict[tuple[str, Node], str] = {}
        self._adopt_attributes()

    def after_foreign_edit(self) -> None:
        self.forget_erased()
        _compat.stable_topological_sort(self.graph)
        self.fake_mode = _compat.propagate_fakes(self.gm, self._example_inputs)
        self._adopt_attributes()

    def _adopt_attributes(self) -> None:
        by_tensor = {id(source.tensor): source for source in self.sources}
        for node in self.graph.find_nodes(op="get_attr"):
            tensor = operator.attrgetter(node.target)(self.gm)
            if node in self.recipes or not isinstance(tensor, torch.Tensor):
                continue
            if id(tensor) not in by_tensor:
                by_tensor[id(tensor)] = Source(tensor)
                self.sources.append(by_tensor[id(tensor)])
            self.recipes[node] = by_tensor[id(tensor)]

    def derive(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Recipe:
        """A recipe. Equal ones are one object, so a weight used twice is folded and packed once."""
        key = (function, repr((args, kwargs)))
        if key not in self._derived:
            self._derived[key] = Recipe(function, *args, **kwargs)
        return self._derived[key]

    def compute(self, recipes: Iterable[Recipe]) -> dict[Recipe, Any]:
        return dict(evaluate(recipes, self._values))

    def constants(self, recipes: Sequence[Recipe]) -> list[Node]:
        """``get_attr`` nodes holding the recipes' values. If one fails, nothing is added."""
        values = self.compute(recipe for recipe in recipes if recipe not in self._nodes)
        for recipe in recipes:
            if recipe not in self._nodes:
                self._add_constant(recipe, values[recipe])
        return [self._nodes[recipe] for recipe in recipes]

    def _add_constant(self, recipe: Recipe, tensor: torch.Tensor) -> None:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = _compat.add_frozen_constant(self.gm, tensor)
        if not tensor.is_mkldnn:
            node.meta["val"] = self.fake_mode.from_tensor(tensor, static_shapes=True)
        self.recipes[node], self._nodes[recipe], self._values[recipe] = recipe, node, tensor

    def forget_erased(self) -> None:
        """Patterns erase nodes without telling us."""
        for recipe, node in list(self._nodes.items()):
            if _compat.is_erased(node):
                del self._nodes[recipe], self._values[recipe]

    def tensor(self, node: Node) -> torch.Tensor:
        """The real value of a ``get_attr`` node."""
        return operator.attrgetter(str(node.target))(self.gm)

    def call(self, before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, args, kwargs)
        for key in ("stack_trace", "nn_module_stack", "custom"):
            if key in before.meta:
                node.meta[key] = before.meta[key]
        self.update_value(node)
        return node

    def update_value(self, node: Any) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), value_of)
        with self.fake_mode, _compat.python_dispatcher(), _compat.no_autocast():
            node.meta["val"] = node.target(*args, **kwargs)

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.erase_unused(old)

    def erase_unused(self, node: Node) -> None:
        """Erase a node without users, and what only it used. This frees replaced weights."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node.users or node.op == "placeholder" or _compat.is_erased(node):
                continue
            if node.op == "call_function" and node.is_impure():
                continue
            pending.extend(node.all_input_nodes)
            self.graph.erase_node(node)
            recipe = self.recipes.pop(node, None)
            if recipe is not None and self._nodes.get(recipe) is node:
                del self._nodes[recipe], self._values[recipe]
                delattr(self.gm, str(node.target))

    def drop_unused_attributes(self) -> None:
        used = {node.target for node in self.graph.find_nodes(op="get_attr")}
        for name, _ in list(self.gm.named_buffers(recurse=False, remove_duplicate=False)):
            if name not in used:
                delattr(self.gm, name)

    @contextlib.contextmanager
    def attempt(self, rewrite: str, node: Node) -> Iterator[None]:
        """Record the block as one use of a rewrite, or as declined. It edits only once sure."""
        try:
            yield
        except DeclinedError as reason:
            self._declined[rewrite, node] = str(reason)
        else:
            self._declined.pop((rewrite, node), None)
            LEDGER.applied(rewrite)

    def report_declined(self) -> None:
        """Passes run many rounds, and a refusal counts once."""
        for (rewrite, _), reason in self._declined.items():
            LEDGER.declined(rewrite, reason)
