"""One process under the launcher or the instrumentor: its guard, and what that is attached to."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from hopguard._api.guard import Guard
from hopguard._launch import watcher
from hopguard._launch.outlets import LaunchOutlets
from hopguard._launch.policy import read_policy
from hopguard._runtime.context import apart
from hopguard._runtime.request import REQUEST_PROBES, OpenRequest, RequestProbe
from hopguard.adapters._kit.marks import marks_of
from hopguard.adapters._kit.spec import BEFORE_INSTRUMENT, Adapter
from hopguard.telemetry._spans import Providers


class GuardedProcess(RequestProbe):
    def __init__(self, keys: list[str]) -> None:
        self._path = os.environ.get(watcher.POLICY) or None
        self.guard, self._run = read_policy(self._path, os.environ.get(watcher.MODE), keys)
        self._has_keys = bool(keys)
        self._adapters: list[Adapter] = []
        self._active = True
        self._seen = self._app_has_a_guard = False
        Providers.outlets = LaunchOutlets(os.environ.get(watcher.RECORD), draw=not self._path)
        REQUEST_PROBES.append(self)
        BEFORE_INSTRUMENT.append(self._meet)

    def guard_framework(self, name: str) -> None:
        if self._active:
            adapter: Adapter = import_module(f"hopguard.adapters.{name}").ADAPTER
            adapter.install(self.guard, prompt=self._run.prompt)
            self._adapters.append(adapter)

    def guard_asgi(self, app: Any) -> Any:
        """Wrap an ASGI app so that no call inherits the request of the call before it.

        With keys, a call that has an envelope continues that envelope's request.
        """
        from hopguard.adapters import asgi

        async def plain(scope: Any, receive: Any, send: Any) -> None:
            await app(scope, receive, send)

        door = asgi.attach(plain, self.guard, **self._admission()) if self._has_keys else None

        async def guarded(scope: Any, receive: Any, send: Any) -> None:
            if door is not None and self._active:
                return await door(scope, receive, send)  # type: ignore[no-any-return]
            with apart():
                await app(scope, receive, send)

        return guarded

    def guard_celery(self, app: Any) -> None:
        from hopguard.adapters import celery

        if self._active:
            celery.attach(app, self.guard, **self._admission())

    def guard_httpx(self, client: Any) -> None:
        from hopguard.adapters import httpx

        if self._active and self._run.hosts:
            httpx.attach(client, self.guard, hosts=self._run.hosts)

    def opened(self, request: OpenRequest) -> None:
        """Tell the launcher that a request has been seen.

        When enforcing, a request under the app's own guard doesn't count, since it doesn't show
        that the launcher's policy applies.
        """
        counts = request.config is self.guard._config or self.guard.mode == "observe"
        if counts and not self._seen:
            self._seen = True
            watcher.note(watcher.SEEN)

    def undo(self) -> None:
        self._step_aside()
        if not self._app_has_a_guard:  # otherwise the app's guard relies on the same patches
            for adapter in self._adapters:
                adapter.uninstall()
        Providers.outlets = None
        REQUEST_PROBES.remove(self)
        BEFORE_INSTRUMENT.remove(self._meet)

    def _admission(self) -> dict[str, Any]:
        return self._run.model_dump(include={"require_envelope", "max_age"}, exclude_none=True)

    def _meet(self, app: Any, guard: Guard) -> None:
        """Step aside or refuse when the app calls `instrument`: its guard would silently win."""
        what = app.__name__ if isinstance(app, type) else type(app).__name__
        clash = f"the app instruments its {what} with a guard of its own, {guard.name!r}"
        if self.guard.mode == "enforce":
            watcher.refuse(
                f"{clash}, so {self._path} can't be enforced. Remove the call of "
                "hopguard.instrument, or load the policy there with Guard.from_file."
            )
        if any(mark.guard is self.guard for mark in marks_of(app)):
            watcher.refuse(f"{clash}. Unset HOPGUARD_KEYS, which gave it to the launcher's guard.")
        if self._active:
            watcher.say(f"{clash}. From here on, only that guard applies.")
        self._app_has_a_guard = True
        self._step_aside()

    def _step_aside(self) -> None:
        self._active = False
        for adapter in self._adapters:
            adapter.default_guard = None
