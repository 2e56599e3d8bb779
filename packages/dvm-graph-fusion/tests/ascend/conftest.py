import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("strict_npu")

# The stand-ins for an NPU live with the tests of npu-inductor-hooks.
sys.path.append(str(Path(__file__).parents[3] / "npu-inductor-hooks" / "tests"))
