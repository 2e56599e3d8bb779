"""The doctor, on made-up installations: a folder of packages and nothing else on the path."""

import base64
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import npu_inductor_hooks

TORCH = """
import os, types
__version__ = "2.13.0"
version = types.SimpleNamespace(cuda={cuda}, hip=None)
if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != "0":
    import torch_npu
"""
NO_CARDS = "import torch, types; torch.npu = types.SimpleNamespace(device_count=lambda: 0)"


class Site:
    def __init__(self, folder):
        self.folder = folder
        (folder / "npu_inductor_hooks").symlink_to(Path(npu_inductor_hooks.__file__).parent)
        self.install("torch", "2.13.0+cpu", TORCH.format(cuda=None))
        self.install("torch_npu", "2.13.0", NO_CARDS)
        self.install("triton_ascend", "3.2.0", "# Ascend's", package="triton")
        self.install("pybind11", "3.1.0")

    def install(self, name, version, source="", package=None):
        package = package or name
        (self.folder / package).mkdir(exist_ok=True)
        (self.folder / package / "__init__.py").write_text(source)
        info = self.folder / f"{name}-0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        digest = base64.urlsafe_b64encode(hashlib.sha256(source.encode()).digest()).decode()
        (info / "RECORD").write_text(f"{package}/__init__.py,sha256={digest.rstrip('=')},0\n")

    def uninstall(self, name):
        (self.folder / f"{name}-0.dist-info").rename(self.folder / f"{name}.removed")

    def doctor(self, *options):
        # The interpreter that a virtual environment was made from has none of its packages.
        python = self.folder / "env" / "bin" / "python"
        if not python.exists():
            subprocess.run(
                [sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True
            )
        command = [python, "-B", "-m", "npu_inductor_hooks", "doctor", *options]
        done = subprocess.run(
            command, env={"PYTHONPATH": str(self.folder)}, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (1, "")
        return done.stdout

    def remedy_for(self, problem):
        faults = json.loads(self.doctor("--json"))["faults"]
        return next((fault["remedy"] for fault in faults if problem in fault["problem"]), None)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_versions_that_fit_are_no_fault_but_missing_libraries_and_cards_are(site):
    text = site.doctor()
    assert "triton-ascend  3.2.0" in text
    assert "CANN libraries do not load: libascendcl.so" in text
    assert "finds no NPU" in text
    assert "the hook is_gpu cannot be applied" in text
    assert not any(word in text for word in ("does not fit", "shadows", "pybind11", "CUDA"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libhccl.so: no such file')", "libhccl"),
        ("import os; os._exit(134)", "died"),
    ],
)
def test_when_torch_npu_breaks_import_torch(site, source, cause):
    site.install("torch_npu", "2.13.0", source)
    faults = json.loads(site.doctor("--json"))["faults"]
    (fault,) = [fault for fault in faults if "import torch fails too" in fault["problem"]]
    assert cause in fault["problem"]
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in fault["remedy"]


@pytest.mark.parametrize(
    ("change", "problem", "remedy"),
    [
        (("torch_npu", "2.11.0.post3", NO_CARDS), "does not fit torch 2.13", "Install torch 2.11"),
        (("torch", "2.9.0", TORCH.format(cuda=None)), "2.9.0 is not supported", "2.11 to 2.16"),
        (("torch", "2.13.0", TORCH.format(cuda=13)), "CUDA or ROCm build", "CPU build"),
        (("torch", "2.13.0", "1 / 0"), "fails even without torch_npu", "Reinstall"),
        (("triton", "3.6.0", "# stock"), "another shadows it", "pip uninstall triton"),
        (("triton", "3.6.0", "# Ascend's"), "mixed in one folder", "pip uninstall triton"),
    ],
)
def test_what_is_installed_wrongly(site, change, problem, remedy):
    site.install(*change)
    assert remedy in site.remedy_for(problem)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("torch", "CPU build"), ("torch_npu", "torch_npu==2.13.*"), ("triton_ascend", "pybind11")],
)
def test_what_is_not_installed(site, name, remedy):
    site.uninstall(name)
    assert remedy in site.remedy_for(f"{name.replace('n_a', 'n-a')} is not installed")


def test_triton_ascends_undeclared_import(site):
    (site.folder / "pybind11").rename(site.folder / "removed")
    assert site.remedy_for("needs pybind11") == "pip install pybind11"
