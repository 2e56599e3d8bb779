"""``generate()`` under ``fuse``: the first reply, the time per token, and the guards' cost."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from fusing import load, replays, settle
from harness import Row, Worker, attempt, float_dtype, started
from timing import interleaved, seconds, timed

import dvm_graph_fusion as dvm

CASES = ("Llama generate",)
EAGER, GROWING, STATIC = WAYS = ("eager", "fuse, default cache", "fuse, static cache")
TOKENS = 128


class Bench:
    def __init__(self, way: str, device: str) -> None:
        self.way, self.device = way, device
        self.model, self.eager, self.prompt = load("Llama", "decode", device)
        self.model.generation_config.eos_token_id = None  # so that every reply is as long
        self.options = {"cache_implementation": "static"} if way == STATIC else {}
        self.replies: list[list[int]] = []

    def generate(self, model: Any, tokens: int, **options: Any) -> list[int]:
        mask = torch.ones_like(self.prompt)
        ids = model.generate(
            self.prompt, attention_mask=mask, max_new_tokens=tokens, do_sample=False, **options
        )
        return ids[0, self.prompt.shape[1] :].tolist()

    def reply(self) -> None:
        self.replies.append(self.generate(self.model, TOKENS, **self.options))

    def warm_up(self) -> None:
        """Starts the device and its matrix library, and runs nothing of the model."""
        x = torch.ones(64, 64, device=self.device, dtype=float_dtype(self.device))
        (x @ x).sum().item()

    def first_reply(self) -> float:
        wait = 0.0 if self.way == EAGER else seconds(lambda: dvm.fuse(self.model), self.device)
        return wait + self.time_reply()

    def settle(self) -> None:
        if self.way != EAGER:
            settle(self.reply, self.device, calls=0)

    def time_reply(self) -> float:
        return seconds(self.reply, self.device)

    @torch.no_grad()
    def check(self) -> Row:
        """Ties flip tokens, so eager reads each reply and must rate every token about best."""
        worst, limit = 0.0, 5e-2 if self.device == "cuda" else 1e-4
        for reply in set(map(tuple, self.replies)):
            assert len(reply) == TOKENS, f"a reply has {len(reply)} tokens"
            chosen = torch.tensor(reply, device=self.device)
            ids = torch.cat([self.prompt[0], chosen[:-1]])[None]
            logits = self.eager(ids, use_cache=False).logits[0, -TOKENS:].float()
            gaps = logits.amax(1) - logits.gather(1, chosen[:, None])[:, 0]
            gap = float(gaps.max() / logits.abs().max())
            assert gap <= limit, f"a token's logit is {gap:.1e} below the best, over {limit:.1e}"
            worst = max(worst, gap)
        return {"logit gap": worst}

    def replays(self) -> Row:
        return replays(self.way)

    @torch.no_grad()
    def guards(self) -> Row:
        """The arguments of a decode step come from the twin, as a hook would change the guards."""
        from transformers import StaticCache

        from dvm_graph_fusion._routes.fuse.modules import fused_of

        in_a_reply = self._time_in_reply(fused_of(self.model).latest.guards)
        calls = []
        cache = StaticCache(self.eager.config, max_cache_len=self.prompt.shape[1] + TOKENS - 1)
        with self.eager.register_forward_pre_hook(
            lambda _, *call: calls.append(call), with_kwargs=True
        ):
            self.generate(
                self.eager, 2, past_key_values=cache, disable_compile=True, eos_token_id=None
            )
        args, kwargs = calls[-1]
        for _ in range(16):
            self.model(*args, **kwargs)
        guards = fused_of(self.model).latest.guards
        match = functools.partial(guards.match, (self.model, args, kwargs))
        assert match() is not None, "the latest recording does not match a decode step"
        in_a_loop = interleaved({"": lambda: seconds(match, "cpu", 100)}, 9)[""]
        return {"guards µs": in_a_loop * 1e6, "guards in a reply µs": in_a_reply * 1e6}

    def _time_in_reply(self, guards: Any) -> float:
        """There, the rest of each step has pushed what they read out of the processor's caches."""
        times, match = [], guards.match

        def timed_match(root: Any) -> Any:
            loaded, elapsed = timed(match, root)
            times.append(elapsed)
            return loaded

        with mock.patch.object(guards, "match", timed_match):
            self.generate(self.model, TOKENS, **self.options)
        return statistics.median(times)


def run(device: str, cases: Any, jobs: int, cache: Path) -> Iterator[Row]:
    with started(cache, "fuse_generate", [(way,) for way in WAYS], device) as by_key:
        workers = {way: worker for (way,), worker in by_key.items()}
        _call_all(workers, "warm_up")
        first = {}
        for way, worker in reversed(workers.items()):  # Eager finds the libraries' files read.
            first[way] = attempt(f"generate with {way}", worker.call, "first_reply")
            worker.pause()
        workers = {way: worker for way, worker in workers.items() if first[way]}
        workers = _call_all(workers, "settle")
        timers = {way: functools.partial(w.call, "time_reply") for way, w in workers.items()}
        times = interleaved(timers, 5)
        for way, worker in workers.items():
            row = {"way": way, "first reply s": first[way], "ms a token": times[way] / TOKENS * 1e3}
            if EAGER in workers:
                row["first reply over eager's"] = first[way] / first[EAGER]
                row["times eager's speed"] = times[EAGER] / times[way]
            row |= attempt(f"the check of {way}", worker.call, "check") or {"logit gap": "FAILED"}
            if way != EAGER:
                row |= attempt(way, worker.call, "replays") or {}
            if way == STATIC:
                row |= attempt("timing the guards", worker.call, "guards") or {}
            yield row


def _call_all(workers: Mapping[str, Worker], method: str) -> dict[str, Worker]:
    """At the same time. Returns those that succeed."""

    def succeeds(way: str) -> bool:
        return bool(attempt(f"generate with {way}", lambda: [workers[way].call(method)]))

    with ThreadPoolExecutor() as pool:
        outcomes = dict(zip(workers, pool.map(succeeds, workers), strict=True))
    return {way: worker for way, worker in workers.items() if outcomes[way]}
