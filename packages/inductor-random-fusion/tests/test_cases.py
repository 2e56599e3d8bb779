import pytest
import random_cases
import torch

import inductor_random_fusion as fusion

pytestmark = pytest.mark.slow

# The portable stream has other numbers than eager unless fallback_random is set, and then it runs
# the code that the eager stream runs.
PORTABLE_CASES = [
    case
    for case in random_cases.CASES
    if case is not random_cases.case_seed_matches_eager
    and (case is random_cases.case_bernoulli_fallback or not case.__name__.endswith("_fallback"))
]


def name(case):
    return case.__name__.removeprefix("case_")


@pytest.mark.parametrize("case", random_cases.CASES, ids=name)
def test_eager_stream(case):
    with fusion.enable():
        case(torch.compile)


@pytest.mark.parametrize("case", PORTABLE_CASES, ids=name)
def test_portable_stream(case):
    with fusion.enable(stream="portable"):
        case(torch.compile)
