"""Where a build's binary comes from: the package, the disk cache, or NVRTC.

The build hook loads this file without torch.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from . import builds
from .builds import INTERPRETERS, STACK_MACHINE, Build

SHIPPED_FOLDER = Path(__file__).parent / "shipped"
SHIPPED_BUILDS = (*INTERPRETERS, STACK_MACHINE)
SHIPPED_ARCHITECTURES = (70, 80, 90, 100, 120)
"""The first of each family, which runs on the rest of it."""
SAME_MATH = ((12, 6), (13, 5))
"""The first and last NVRTC whose math functions are known to give the shipped builds' bits.

A hot kernel is built by the installed NVRTC, and must give the same bits as the interpreter.
"""

CACHE_VERSION = 2
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def shipped_name(build: Build, architecture: int) -> str:
    """It follows the source, so a checkout never runs a binary that is out of date."""
    return f"sm_{architecture}_{build.digest(architecture)}.cubin"


def shipped_image(build: Build, capability: tuple[int, int]) -> bytes | None:
    architecture = builds.architecture_for(capability, SHIPPED_ARCHITECTURES)
    oldest, newest = SAME_MATH
    if architecture is None or not oldest <= builds.nvrtc_version() <= newest:
        return None
    path = SHIPPED_FOLDER / shipped_name(build, architecture)
    return path.read_bytes() if path.exists() else None


def cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "dvm-graph-fusion")


def built_image(build: Build, architecture: int) -> bytes:
    """From the disk cache if it is intact there, otherwise from NVRTC."""
    major, minor = builds.nvrtc_version()
    name = f"{CACHE_VERSION}_{major}.{minor}_{build.digest(architecture)}.cubin"
    path = cache_directory() / name
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, image = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(image).digest() == checksum:
            return image
    image = builds.compile_build(build, architecture)
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            written = Path(folder, path.name)
            written.write_bytes(hashlib.sha256(image).digest() + image)
            written.replace(path)
    return image
