"""The entry point that `opentelemetry-instrument` loads."""

from __future__ import annotations

import os
import sys
from typing import Any, ClassVar

from hopguard._launch import hooks
from hopguard._launch.watcher import POLICY, ImportWatcher, say


class HopguardInstrumentor:
    """Guards this process as `hopguard run` does, if ``HOPGUARD_POLICY`` names a policy file.

    It has the two methods of OpenTelemetry's ``BaseInstrumentor``, without needing that package.
    """

    _watcher: ClassVar[ImportWatcher | None] = None

    def instrument(self, **_: Any) -> None:
        watched = any(getattr(finder, "is_hopguards", False) for finder in sys.meta_path)
        if watched or not os.environ.get(POLICY):
            return
        os.environ[POLICY] = os.path.abspath(os.environ[POLICY])  # a child may change its folder
        mode = hooks.process().guard.mode
        HopguardInstrumentor._watcher = watcher = ImportWatcher()
        watcher.start()
        say(f"this process is under {os.environ[POLICY]}, in {mode} mode.")

    def uninstrument(self, **_: Any) -> None:
        if self._watcher is not None:
            self._watcher.stop()
            HopguardInstrumentor._watcher = None
            while hooks.undoing:
                hooks.undoing.pop()()
