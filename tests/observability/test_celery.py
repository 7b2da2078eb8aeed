"""What Celery raises to steer a task."""

import celery
from cryptography.fernet import Fernet

import hopguard
from tests.watching import TEXT, relay


def test_a_task_that_steps_aside_is_no_error(telemetry):
    guard = telemetry.guard(keys=[Fernet.generate_key()])
    app = hopguard.instrument(celery.Celery(broker="memory://", set_as_current=False), guard)

    def step_aside():
        raise celery.exceptions.Ignore

    @app.task(shared=False)
    def task():
        with guard.request(TEXT):
            relay(guard, "a")(then=step_aside)

    assert task.apply().state == "IGNORED"
    assert [span.status.is_ok for span in telemetry.spans] == [True, True]
