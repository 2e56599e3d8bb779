import functools
import inspect
import sys
import threading
import types
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
import torch
import torch._inductor.config as inductor_config


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("patched_library")
    module.greet = lambda name, mark="": name + mark
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def suffix(text):
    return lambda original, *args, **kwargs: original(*args, **kwargs) + text


def test_patch_reaches_copies_imported_before_and_during(shared, library, monkeypatch):
    original = library.greet
    early, late = types.ModuleType("early"), types.ModuleType("late")
    monkeypatch.setitem(sys.modules, "early", early)
    monkeypatch.setitem(sys.modules, "late", late)
    early.greet = library.greet
    with shared.patching.wrapped(library, "greet", suffix("1")):
        late.greet = library.greet
        assert early.greet("a") == "a1"
        assert inspect.signature(library.greet) == inspect.signature(original)
    assert library.greet is early.greet is late.greet is original


def test_patches_removed_in_any_order_leave_the_original(copies, library):
    original = library.greet
    inner, outer = ExitStack(), ExitStack()
    inner.enter_context(copies[0].patching.wrapped(library, "greet", suffix("1")))
    outer.enter_context(copies[1].patching.wrapped(library, "greet", suffix("2")))
    assert library.greet("a") == "a12"
    inner.close()
    assert library.greet("a") == "a2"
    outer.close()
    assert library.greet is original


def test_a_strangers_wrapper_is_kept(shared, library):
    with shared.patching.wrapped(library, "greet", suffix("1")):
        ours = library.greet
        library.greet = functools.wraps(ours)(lambda name: ours(name) + "!")
    assert library.greet("a") == "a!"


def test_patch_of_an_inherited_method_leaves_no_trace(shared):
    class Child(str):
        pass

    with shared.patching.wrapped(Child, "upper", suffix("1")):
        assert Child("a").upper() == "A1"
    assert "upper" not in vars(Child)


def test_missing_hook_leaves_nothing_applied(shared, library):
    original = library.greet

    def install(patches):
        patches.enter_context(shared.patching.wrapped(library, "greet", suffix("1")))
        shared.patching.require("torch", "no_such.hook")

    switch = shared.life_cycle.Switch(install)
    with pytest.raises(RuntimeError, match=r"torch\.no_such\.hook.*2\.11 to 2\.16"):
        switch.enable("options")
    assert library.greet is original
    assert not switch.is_enabled()


def test_switch_nests(shared):
    events = []
    switch = shared.life_cycle.Switch(lambda patches: patches.callback(events.append, "undone"))
    with switch.enable("outer"):
        with switch.enable("inner"):
            assert switch.options == "inner"
        assert (switch.options, events) == ("outer", [])
        switch.enable("left open")
        switch.disable()
        assert not switch.is_enabled()
    assert events == ["undone"]


def test_bad_options_list_the_valid_ones(shared):
    @dataclass
    class Options:
        colour: str = "red"

    with pytest.raises(TypeError, match=r"'color'.*colour"):
        shared.life_cycle.parse_options(Options, {"color": "red"})
    with pytest.raises(ValueError, match="True, False"):
        shared.life_cycle.check_choice("flag", 1, (True, False))


def test_ledger_counts_and_is_bounded(shared):
    ledger = shared.reporting.Ledger()
    for index in range(shared.reporting.MAX_ENTRIES + 4):
        ledger.applied(f"op{index}")
    ledger.declined("cumsum", "no rule", count=2)
    ledger.declined("cumsum", "no rule")
    report = ledger.report()
    assert (len(report.applied), report.dropped) == (shared.reporting.MAX_ENTRIES - 1, 5)
    assert str(report).splitlines()[-2].split() == ["declined", "cumsum", "3", "no", "rule"]


def test_chain_uuid_follows_options_and_needs_every_member(shared):
    def chain(existing, options):
        added = shared.passes.PackagePass(shared.passes.Stage.RANDOM, suffix, options)
        return shared.passes.PassChain(existing, added)

    assert chain(None, 1).uuid() == chain(None, 1).uuid() != chain(None, 2).uuid()
    assert chain(lambda graph: None, 1).uuid() is None


@pytest.mark.parametrize("given_by", ["config", "options"])
def test_passes_run_once_in_stage_order_from_a_new_thread(copies, given_by):
    option, calls = "post_grad_custom_post_pass", []

    def settings(copy, stage):
        added = copy.passes.PackagePass(
            copy.passes.Stage[stage], lambda graph, name: calls.append(name), stage
        )
        return copy.passes.inductor_settings(lambda: {option: added})

    def compile_and_run():
        user = {option: lambda graph: calls.append("USER")}
        with inductor_config.patch(user if given_by == "config" else {}):
            options = user if given_by == "options" else None
            torch.compile(lambda x: x @ x, options=options)(torch.ones(2, 2))

    torch.compiler.reset()
    with settings(copies[0], "RANDOM"), settings(copies[1], "REGION_FUSION"):
        thread = threading.Thread(target=compile_and_run)
        thread.start()
        thread.join()
    assert calls == ["USER", "RANDOM", "REGION_FUSION"]
