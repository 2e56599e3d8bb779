"""What is installed, what it declares, and its public API."""

import re
from importlib import metadata, resources, util
from pathlib import Path

import pytest
from installed import CHANGED_BY_IMPORTING, EXPECTED, MODULES, NAMES, module_name
from public_api import describe, is_kept, pinned

each_package = pytest.mark.parametrize("name", EXPECTED)


def test_just_the_expected_packages_are_installed():
    assert {name for name in NAMES if util.find_spec(module_name(name))} == set(EXPECTED)


def test_importing_changes_nothing():
    assert not CHANGED_BY_IMPORTING


@each_package
def test_no_package_names_another(name):
    """import-linter sees import statements, but not a module that is named in a string."""
    others = "|".join(module_name(other) for other in NAMES if other != name)
    sources = list(Path(MODULES[name].__file__).parent.rglob("*.py"))
    assert sources
    assert not [path for path in sources if re.search(others, path.read_text())]


@each_package
def test_the_metadata_is_complete(name):
    declared = metadata.metadata(name)
    for field in ("Summary", "Author", "License-Expression", "Requires-Python", "Keywords"):
        assert declared[field], field
    assert name in declared.get_payload()
    assert "Typing :: Typed" in declared.get_all("Classifier")
    assert resources.files(MODULES[name]).joinpath("py.typed").is_file()
    required = [line for line in metadata.requires(name) if "extra ==" not in line]
    others = ["llvmlite>=0.44"] if name == "dvm-graph-fusion" else []
    assert required == [*others, "torch<2.17,>=2.11"]


@each_package
def test_the_public_api_is_as_pinned(name):
    pins, current = pinned(name), set(describe(name))
    assert not [pin for pin in pins if not is_kept(pin, current)], "released programs rely on these"
    assert not current - pins, "pin the additions: python tests-integration/public_api.py"


@pytest.mark.parametrize(
    ("now", "expected"),
    [("f(a, b=1, **c)", True), ("f(a, b)", False), ("f(ab=1)", False), ("f(a, *, b)", False)],
)
def test_a_pinned_function_may_gain_only_optional_parameters(now, expected):
    assert is_kept("f(a)", {now}) is expected
