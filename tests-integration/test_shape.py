"""The packages are laid out alike, and keep torch's private names in one place."""

import ast
import importlib
import re
from pathlib import Path

import pytest
from installed import PACKAGES

# An operator's name is part of a graph, with or without an underscore.
PRIVATE = re.compile(r"torch(?!\.ops\.)(\.\w+)*\._[a-zA-Z]")
MAY_BE_PRIVATE = ("_compat", "_compat.py", "_shared")

each_package = pytest.mark.parametrize("package", PACKAGES, ids=lambda package: package.__name__)


def dotted_names(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Attribute):
        return [ast.unparse(node)]
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


def private_names(source):
    names = (name for node in ast.walk(ast.parse(source)) for name in dotted_names(node))
    return set(filter(PRIVATE.match, names))


@each_package
def test_the_common_parts_have_the_same_names(package):
    def part(name):
        return importlib.import_module(f"{package.__name__}.{name}")

    assert part("_switch").is_enabled is package.is_enabled
    assert part("_options").Options.__module__ == f"{package.__name__}._options"
    assert isinstance(part("_ledger").LEDGER, part("_shared.reporting").Ledger)


@each_package
def test_private_torch_names_are_in_the_compatibility_module(package):
    root = Path(package.__file__).parent
    found = {path.relative_to(root): private_names(path.read_text()) for path in root.rglob("*.py")}
    outside = {path: names for path, names in found.items() if path.parts[0] not in MAY_BE_PRIVATE}
    assert not {path: names for path, names in outside.items() if names}
    assert any(found.values())


@pytest.mark.parametrize(
    "source",
    ["import torch._C", "from torch.utils import _pytree", "torch._C.f()", "f('torch._dynamo')"],
)
def test_each_way_to_reach_a_private_name_is_seen(source):
    assert private_names(source)
