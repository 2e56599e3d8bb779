"""Generated programs do under ``fuse`` what they do in eager, while their state changes."""

import random_programs


def test_generated_programs_agree_with_eager_and_are_replayed(request):
    seeds = range(10_000 if request.config.getoption("--all-samples") else 150)
    counts, failures = random_programs.run(seeds)
    assert not failures, "`python random_programs.py SEED` shows a program"
    assert counts["replayed"] > counts["calls"] / 4


def test_programs_that_replay_an_index_out_of_range():
    counts, failures = random_programs.run([1906, 2072, 4618, 7288])
    assert not failures
    assert counts["replayed"]
