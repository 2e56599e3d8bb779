"""Private torch names, which may differ between the supported versions."""

# ruff: noqa: F403
from .autograd import *
from .compilers import *
from .dispatcher import *
from .modules import *
from .onednn import *
from .settings import *
from .tensors import *
from .tracing import *
