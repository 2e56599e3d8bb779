"""A graph being frozen: its constants with their recipes, and the edits that passes share."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from .. import _compat
from .._ledger import LEDGER, DeclinedError
from .._options import Options
from .._weights.constant import Constant
from .._weights.recipes import Recipe, Source, evaluate, literal, real_tensors
from .._weights.store import STORE


def value_of(node: Any) -> Any:
    """The fake value of a node."""
    return node.meta.get("val")


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def add_call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node, with its fake value, in a graph that Inductor is working on."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    fake_args, fake_kwargs = map_arg((args, kwargs), value_of)
    with _compat.current_fake_mode(fake_args), _compat.python_dispatcher(), _compat.no_autocast():
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node


def _written_attributes(gm: GraphModule) -> set[Node]:
    """The ``get_attr`` nodes that share memory with one that the graph copies into."""

    def storage(node: Node) -> int | None:
        tensor = operator.attrgetter(str(node.target))(gm)
        is_strided = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        return _compat.storage_key(tensor) if is_strided else None

    copies = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = {storage(copy.args[0]) for copy in copies if copy.args[0].op == "get_attr"} - {None}
    return {node for node in gm.graph.find_nodes(op="get_attr") if storage(node) in written}


class FrozenGraph:
    """With ``views``, the store's constants for its weights, it shares all that it makes."""

    def __init__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        options: Options,
        views: Sequence[Constant] | None = None,
    ) -> None:
        self.gm, self.graph, self.options = gm, gm.graph, options
        self._example_inputs = example_inputs
        self.fake_mode = _compat.propagate_fakes(gm, example_inputs)
        self.is_shared = views is not None
        self.recipes: dict[Node, Recipe] = {}
        """Constant nodes: the ``get_attr`` ones, and small tensors that the graph builds itself."""
        self.reproducible = True
        """False once a foreign pattern has fired, since it may have read the weights' values."""
        self.written = _written_attributes(gm)
        """The buffers that an exported graph updates, which are no constants."""
        self._sources: dict[int, tuple[torch.Tensor, Recipe]] = {
            id(view.tensor): (view.tensor, view.recipe) for view in views or ()
        }
        self._views = {view.recipe: view for view in views or ()}
        self._nodes: dict[Recipe, Node] = {}
        self._values: dict[Recipe, torch.Tensor] = {}
        self._stored: dict[Recipe, Constant] = {}
        self._declined: dict[tuple[str, Node], str] = {}
        self._adopt_attributes()

    @property
    def is_on_gpu(self) -> bool:
        return all(tensor.is_cuda for tensor, _ in self._sources.values())

    @property
    def shares_weights(self) -> bool:
        """Whether the model's linear weights are to be the only copy."""
        return self.is_shared and bool(self.options.share_weights)

    def take_constants(self) -> list[Constant]:
        """Hand over the shared constants that the finished graph reads, and drop the others."""
        used = [self.recipes.get(node) for node in self.graph.find_nodes(op="get_attr")]
        known = {**self._views, **self._stored}
        constants = [known[recipe] for recipe in used if recipe in known]
        self._stored.clear()
        self._views.clear()
        return constants

    def after_foreign_edit(self) -> None:
        self.forget_erased()
        _compat.stable_topological_sort(self.graph)
        self.fake_mode = _compat.propagate_fakes(self.gm, self._example_inputs)
        self._adopt_attributes()

    def _adopt_attributes(self) -> None:
        for node in self.graph.find_nodes(op="get_attr"):
            tensor = operator.attrgetter(node.target)(self.gm)
            if node in self.recipes or node in self.written or not isinstance(tensor, torch.Tensor):
                continue
            if id(tensor) not in self._sources:
                self._sources[id(tensor)] = tensor, self._source(tensor, node)
            self.recipes[node] = self._sources[id(tensor)][1]

    def _source(self, tensor: torch.Tensor, node: Node) -> Source:
        if self.is_shared and _compat.is_literal(node):
            return literal(tensor)
        with real_tensors():
            return Source(tensor.detach())

    def constants(self, recipes: Sequence[Recipe]) -> list[Node]:
        """``get_attr`` nodes holding the recipes' values. If one fails, nothing is added."""
        missing = [recipe for recipe in recipes if recipe not in self._nodes]
        if self.is_shared:
            stored = STORE.constants(missing, self._values)
            self._stored.update(stored)
            values = {recipe: constant.tensor for recipe, constant in stored.items()}
        else:
            values = dict(evaluate(missing, self._values))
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
                self._forget(recipe)

    def _forget(self, recipe: Recipe) -> None:
        del self._nodes[recipe], self._values[recipe]
        self._stored.pop(recipe, None)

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
                self._forget(recipe)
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
