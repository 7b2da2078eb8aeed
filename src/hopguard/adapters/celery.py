"""Carries the open request in the headers of a Celery app's tasks, and continues it in them.

Celery logs and swallows what a signal handler raises, so signals could refuse nothing.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hopguard._api.guard import Guard
from hopguard._remote import calls
from hopguard._remote.calls import Header, IncomingCall, OutgoingCall
from hopguard._runtime.context import open_scope
from hopguard.adapters._kit.spec import Adapter, made_by
from hopguard.adapters._kit.transport import Admission, TurnedAway, claim, extend
from hopguard.core.errors import ConfigurationError, violation_in
from hopguard.telemetry._control_flow import declare_control_flow

_HOUSEKEEPING = "celery.backend_cleanup"  # celery beat sends it, from no request


def attach(
    app: Any, guard: Guard, *, require_envelope: bool = False, max_age: float = 86400
) -> Any:
    from celery import Celery
    from celery.exceptions import Ignore

    if not isinstance(app, Celery):
        raise ConfigurationError("Instrument the Celery app, which covers all of its tasks.")
    courier = _Courier(app, Admission(guard, require_envelope=require_envelope, max_age=max_age))
    claim(app, guard)
    declare_control_flow(Ignore)  # which `Task.replace` raises

    class GuardedTask:
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return courier.call(self, super().__call__, args, kwargs)  # type: ignore[misc]

        def retry(
            self, args: Any = None, kwargs: Any = None, exc: Any = None, *a: Any, **k: Any
        ) -> Any:
            courier.refuse_retry(exc or sys.exc_info()[1])
            return super().retry(args, kwargs, exc, *a, **k)  # type: ignore[misc]

    class Registry:
        def __setitem__(self, name: str, task: Any) -> None:
            if not isinstance(task, GuardedTask):
                extend(task, GuardedTask)
            super().__setitem__(name, task)  # type: ignore[misc]

    # Every task passes through the registry, whatever its base class and whenever it is defined.
    # The public `app.tasks` would finalize the app, perhaps before it is configured.
    extend(app._tasks, Registry)
    for name, task in list(app._tasks.items()):
        app._tasks[name] = task
    app.send_task = functools.partial(courier.send, app.send_task)
    return app


class _TaskRun:
    """One run of one message. It is stored on Celery's request object, and lasts as long."""

    incoming: IncomingCall | None = None
    failed = False


class _Courier:
    def __init__(self, app: Any, admission: Admission) -> None:
        self._app = app
        self._admission = admission
        self._config = admission.config
        self._max_age = admission.max_age

    def call(self, task: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        request = task.request
        if request.called_directly or _delivery(request):
            with self._aftermath():
                return call(*args, **kwargs)
        delivery = request.hopguard_delivery = _TaskRun()
        # Celery skips its own __call__ too, which would hide the message's request from the task.
        body = task.run if call.__module__.startswith("celery.app.") else call
        if request.is_eager:  # in the sender's thread, and so in its request
            return body(*args, **kwargs)
        incoming = delivery.incoming = self._admit(task)
        try:
            with self._admission.inside(incoming):
                return body(*args, **kwargs)
        except BaseException:
            delivery.failed = True
            raise

    def refuse_retry(self, cause: BaseException | None) -> None:
        """Raise instead of retrying a violation: the same envelope would be refused every time."""
        if scope := open_scope(self._config):
            scope.request.check()
        if violation := violation_in(cause):
            raise violation

    def send(
        self,
        send_task: Callable[..., Any],
        name: str,
        args: Any = None,
        kwargs: Any = None,
        countdown: float | None = None,
        eta: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        with calls.carried(self._config):
            if header := self._header(_due(countdown, eta), options):
                given = options.get("headers") or {}
                options["headers"] = {**given, calls.ENVELOPE: header.value()}
        return send_task(name, args, kwargs, countdown, eta, *rest, **options)

    def _header(self, due: float, options: dict[str, Any]) -> Header | None:
        task, delivery = self._app.current_worker_task, self._running()
        is_retry = task and options.get("retries") and options.get("task_id") == task.request.id
        if not is_retry and (outgoing := OutgoingCall.here(self._config)):
            return outgoing.header(self._max_age, due)
        if delivery is None or delivery.incoming is None:
            return None
        # Celery sends the rest of a chain, callbacks and errbacks after the task has returned.
        if is_retry or delivery.failed:
            return delivery.incoming.again(self._max_age, due)
        return delivery.incoming.onward(self._max_age, due)

    def _aftermath(self) -> AbstractContextManager[None]:
        """Reopen a failed task's request for an errback that Celery calls in place.

        Celery does that with an errback that takes ``(request, exc, traceback)``.
        """
        delivery = self._running()
        if delivery and delivery.failed and delivery.incoming and not open_scope(self._config):
            return delivery.incoming.anew().inside()
        return nullcontext()

    def _running(self) -> _TaskRun | None:
        task = self._app.current_worker_task
        return _delivery(task.request) if task else None

    def _admit(self, task: Any) -> IncomingCall | None:
        header = (task.request.headers or {}).get(calls.ENVELOPE)
        try:
            return self._admission.admit(header, exempt=task.name == _HOUSEKEEPING)
        except TurnedAway as refusal:
            raise refusal.violation from None


def _delivery(request: Any) -> _TaskRun | None:
    return getattr(request, "hopguard_delivery", None)


def _due(countdown: float | None, eta: Any) -> float:
    """Return when a task is due. It is sealed, as anyone on the broker can edit Celery's ETA."""
    from celery.utils.time import maybe_iso8601, maybe_make_aware

    if countdown:
        return time.time() + countdown
    return float(maybe_make_aware(maybe_iso8601(eta)).timestamp()) if eta else 0


ADAPTER = Adapter(distribution="celery", accepts=made_by("celery"), attach=attach)
instrument = ADAPTER.instrument
