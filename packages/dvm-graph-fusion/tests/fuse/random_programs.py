"""Play a seeded program and script with and without ``fuse``, and compare after every step.

``python random_programs.py FIRST LAST`` runs those seeds, both included, and lists the failures.
``python random_programs.py SEED`` also prints the program, its script and what was not replayed.
"""

import collections
import contextlib
import contextvars
import random
import sys
import traceback
import warnings

from fuse_outcomes import difference
from program_script import Call, make_script
from program_source import make_program
from program_world import World
from reported import replays

import dvm_graph_fusion as dvm
from dvm_graph_fusion._targets.extension import native

FLOAT32, BFLOAT16 = 1e-4, 0.08  # tolerances, as shares of the largest number in a record


class Mismatch(AssertionError):
    pass


def generate(seed):
    generator = random.Random(seed)
    program = make_program(generator)
    return program, make_script(generator, program)


def play_eagerly(seed, program, script):
    with contextlib.closing(World(program, seed, lambda function: function)) as world:
        return [(world.play(step), world.error) for step in script]


def play_fused(seed, program, script, expected, counts):
    tolerance = BFLOAT16 if "autocast('cpu')" in program.source else FLOAT32
    with contextlib.closing(World(program, seed, dvm.fuse)) as world:
        for number, (step, (eager, eager_error)) in enumerate(zip(script, expected, strict=True)):
            before = replays()
            record = world.play(step)
            if isinstance(step, Call):
                counts.update(calls=1, replayed=int(replays() > before))
                if step.autocast:  # its rounding stays in the buffers
                    tolerance = BFLOAT16
            if is_eagers_index_error(world.error, eager_error):
                record["error"] = eager["error"]
            if message := difference(record, eager, tolerance):
                if is_documented_error(step, world.error, eager_error):
                    counts.update(documented=1)
                    return
                error = world.error or eager_error
                message += f" ({' '.join(str(error).split())[:120]})" if error else ""
                where = f"seed {seed}, step {number} ({type(step).__name__})"
                raise Mismatch(f"{where}: {message}") from error


def is_eagers_index_error(error, eager_error):
    """docs/usage.md: ours has both of the types that eager's ops raise for an index."""
    is_ours = isinstance(error, native().OutOfRange)
    return is_ours and isinstance(error, type(eager_error)) and "out of" in str(eager_error)


def is_documented_error(step, error, eager_error):
    """docs/fuse.md: a backward for only some inputs checks all that the call saved."""
    is_partial = getattr(step, "kind", None) in ("some leaves", "between results")
    return is_partial and not eager_error and "modified by an inplace operation" in str(error)


def check(seed, counts):
    """Raise Mismatch, and add to ``counts`` the calls and those replayed whole or in part."""
    program, script = generate(seed)
    dvm.report(clear=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*backward hook")
        expected = contextvars.copy_context().run(play_eagerly, seed, program, script)
        contextvars.copy_context().run(play_fused, seed, program, script, expected, counts)


def run(seeds):
    """The counts, and the failures, each of which is also printed at once."""
    counts, failures = collections.Counter(), []
    for seed in seeds:
        try:
            check(seed, counts)
        except Exception as error:
            failures.append(
                str(error) if isinstance(error, Mismatch) else f"seed {seed}: {error!r}"
            )
            print(traceback.format_exc() if len(seeds) == 1 else failures[-1], flush=True)
    return counts, failures


def show(seed):
    program, script = generate(seed)
    for number, line in enumerate(program.source.splitlines(), 1):
        print(f"{number:3}  {line}".rstrip())
    print(f"\nFused: {', '.join(program.fused)}. Each call is {program.call}.\n")
    for number, step in enumerate(script):
        print(f"{number:3}  {step}")


def main(first, last=None):
    if last is None:
        show(first)
    seeds = range(first, (first if last is None else last) + 1)
    counts, failures = run(seeds)
    if last is None:
        print(*dvm.report().callables, sep="\n")
    print(f"{len(failures)} of {len(seeds)} programs failed")
    print(f"{counts['documented']} ended at the documented error of a partial backward")
    print(f"{counts['replayed']} of {counts['calls']} calls were replayed, whole or in part")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
