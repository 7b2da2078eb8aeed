"""An adapter's patches survive a framework's small changes, and refuse its large ones."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import pytest
import wrapt

from hopguard import ConfigurationError
from hopguard.adapters import Adapter, Patch
from hopguard.adapters._kit.patching import Replacements, locate
from hopguard.testing.conformance.cases import Cases
from hopguard.testing.conformance.teams import handoff, make_guard, serve
from hopguard.testing.conformance.world import REQUEST, Call


def _targets(adapter: Adapter) -> list[tuple[Patch, Any, str]]:
    found = ((patch, *locate(patch.target)) for patch in adapter.patches)
    return [(patch, owner, name) for patch, owner, name in found if hasattr(owner, name)]


def _attributes(adapter: Adapter) -> list[Any]:
    return [inspect.getattr_static(owner, name) for _, owner, name in _targets(adapter)]


class PatchCases(Cases):
    @pytest.fixture
    def adapter(self) -> Iterator[Adapter]:
        """The driver's adapter, with its patches off."""
        self.driver.adapter.uninstall()
        yield self.driver.adapter
        self.driver.adapter.uninstall()

    def assert_guards(self, style: str) -> None:
        world = handoff(Call("delete_records"))
        assert "is done" in serve(self.driver, world, make_guard(), style)
        assert world.ran == []

    def assert_leaves_alone(self, style: str) -> None:
        world = handoff(Call("delete_records"))
        assert "is done" in self.driver.run(self.driver.team(world), REQUEST, style)
        assert world.ran_names == ["delete_records"]

    def test_a_new_keyword_reaches_each_patched_function(
        self, style: str, adapter: Adapter
    ) -> None:
        sent, arrived = set(), set()

        def newer(original: Any, /, *args: Any, added: str = "", **kwargs: Any) -> Any:
            arrived.add(added)
            return original(*args, **kwargs)

        def newer_caller(target: str) -> Callable[..., Any]:
            def function(original: Any, /, *args: Any, **kwargs: Any) -> Any:
                sent.add(target)
                return original(*args, **kwargs, added=target)

            return function

        targets = [t for t in _targets(adapter) if callable(getattr(t[1], t[2]))]
        below, above = Replacements(), Replacements()
        try:
            for _, owner, name in targets:
                below.wrap(owner, name, newer)
            adapter.install()
            for patch, owner, name in targets:
                above.wrap(owner, name, newer_caller(patch.target))
            self.assert_leaves_alone(style)
            self.assert_guards(style)
        finally:
            above.undo()
            adapter.uninstall()
            below.undo()
        assert sent <= arrived

    @pytest.mark.parametrize("first", ["guard", "tracer"])
    def test_another_librarys_wrappers_still_run(
        self, style: str, first: str, adapter: Adapter
    ) -> None:
        called: set[str] = set()

        def traced(target: str) -> Callable[[Any], Any]:
            def wrapper(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
                called.add(target)
                return original(*args, **kwargs)

            return lambda attribute: wrapt.FunctionWrapper(attribute, wrapper)

        theirs = Replacements()
        try:
            if first == "guard":
                adapter.install()
            for patch, owner, name in _targets(adapter):
                if callable(getattr(owner, name)):
                    theirs.replace(owner, name, patch, traced(patch.target))
            self.driver.run(self.driver.team(handoff(Call("read_records"))), REQUEST, style)
            unguarded = called.copy()
            called.clear()
            world = handoff(Call("read_records"), Call("delete_records"))
            assert "is done" in serve(self.driver, world, make_guard(), style)
        finally:
            adapter.uninstall()
            theirs.undo()
        assert world.ran_names == ["read_records"]
        assert unguarded
        assert unguarded <= called

    def test_uninstalling_puts_everything_back(self, adapter: Adapter) -> None:
        style, before = self.driver.styles[0], _attributes(adapter)
        self.assert_guards(style)
        assert not set(map(id, before)) & set(map(id, _attributes(adapter)))
        adapter.uninstall()
        assert all(map(operator.is_, before, _attributes(adapter)))

    def test_a_default_guard_covers_an_app_that_nobody_marked(
        self, style: str, adapter: Adapter
    ) -> None:
        world = handoff(Call("delete_records"), Call("read_records"))
        adapter.install(make_guard())
        assert "is done" in self.driver.run(self.driver.team(world), REQUEST, style)
        assert world.ran_names == ["read_records"]
        adapter.uninstall()
        self.assert_leaves_alone(style)

    def test_a_version_that_lacks_a_target_is_refused_and_left_unpatched(
        self, adapter: Adapter, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        app, before = self.driver.team(handoff()), _attributes(adapter)
        gone = Patch("hopguard:Guard.gone", print, why="It stands for a function that was renamed.")
        monkeypatch.setattr(adapter, "patches", [*adapter.patches, gone])
        with pytest.raises(ConfigurationError, match=r"has no Guard\.gone") as caught:
            self.driver.instrument(app, make_guard(mode="observe"))
        assert f"{adapter.distribution}{adapter.tested}" in str(caught.value)
        assert all(map(operator.is_, before, _attributes(adapter)))

    def test_an_old_version_is_refused_and_a_newer_one_gets_one_warning(
        self, adapter: Adapter, monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture
    ) -> None:
        real, name = metadata.version, adapter.distribution

        def pretend(version: str) -> None:
            monkeypatch.setattr(metadata, "version", lambda n: version if n == name else real(n))

        pretend("0.0.1")
        with pytest.raises(ConfigurationError, match="too old") as caught:
            self.driver.instrument(self.driver.team(handoff()), make_guard())
        assert f"{name}{adapter.tested}" in str(caught.value)
        pretend("999.0")
        for _ in range(2):
            self.assert_guards(self.driver.styles[0])
        assert caplog.text.count(f"{name} 999.0 is newer") == 1
