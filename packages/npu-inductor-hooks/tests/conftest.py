import pytest

import npu_inductor_hooks as hooks
from npu_inductor_hooks._ledger import LEDGER


@pytest.fixture(autouse=True)
def _hooks_off():
    LEDGER.clear()
    yield
    hooks.disable()
