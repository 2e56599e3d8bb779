"""The entry point."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence

from . import output
from .arguments import job_of, parse
from .errors import UsageError, require_extra
from .model.config_file import read_settings
from .plot import plot
from .steps import running, search


def _answer(options: argparse.Namespace) -> running.Result:
    settings, job = read_settings(options.model), job_of(options)
    if options.search == "gpus":
        given = [name for name in ("fsdp", "tensor_parallel") if getattr(options, name)]
        return search.fewest_gpus(settings, job, options.fit, fixed=given)
    with running.prepared(settings, job) as subject:
        if options.search == "batch":
            return search.largest_batch(subject, options.fit)
        if options.search == "tokens":
            return search.longest_context(subject, options.fit)
        return running.run(subject, subject.job)


def _run(options: argparse.Namespace) -> None:
    if options.plot:
        require_extra("matplotlib", "plot")
    with warnings.catch_warnings():
        # Assumptions are listed in the output. The rest is about code that the user did not write.
        warnings.simplefilter("ignore")
        result = _answer(options)
    facts = output.describe(result, options.fit, options.search, options.depth)
    if options.json:
        print(json.dumps(facts, indent=2))
    else:
        print(output.as_text(facts, result.measurement, options.depth))
    if options.plot:
        plot(result.measurement, f"{facts['architecture']}, {facts['mode']}", options.plot)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(parse(argv))
    except UsageError as error:
        print("torch-meta: error:", *str(error).splitlines(), file=sys.stderr)
        for note in error.notes:
            print("note:", note, file=sys.stderr)
        return 2
    return 0
