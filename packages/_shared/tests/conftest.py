import importlib
import sys

import pytest


@pytest.fixture
def copies(tmp_path, request, monkeypatch):
    """Two private copies of the helpers, as two installed packages would carry them."""
    names = ("first_package", "second_package")
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text(f"NAME = {name!r}\n")
        (tmp_path / name / "_shared").symlink_to(request.path.parents[1] / "src")
    monkeypatch.syspath_prepend(tmp_path)
    for name in names:
        for module in ("passes", "patching", "reporting", "life_cycle"):
            importlib.import_module(f"{name}._shared.{module}")
    yield [sys.modules[f"{name}._shared"] for name in names]
    for module in [module for module in sys.modules if module.startswith(names)]:
        del sys.modules[module]


@pytest.fixture
def shared(copies):
    return copies[0]
