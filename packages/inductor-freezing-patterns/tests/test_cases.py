import pytest
import torch
from freezing_cases import CASES
from helpers import applied

import inductor_freezing_patterns as ifp


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__.removeprefix("case_"))
def test_case(case, device):
    with ifp.enable():
        case(torch.compile)
    assert applied("freezing")
