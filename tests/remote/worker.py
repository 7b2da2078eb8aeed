"""A Celery app with the whole team. REDIS in the environment is its broker and its store."""

import os
import time

import redis
from celery import Celery, Task, shared_task

import hopguard
from tests.remote.team import make_guard, make_team


def make_app(url, *, store=None, **options):
    app = Celery("shop", broker=url, backend=url)
    app.conf.update(task_acks_late=True, task_reject_on_worker_lost=True)
    notes = redis.Redis.from_url(url)
    guard = make_guard(store=redis.Redis.from_url(store or url), **options.pop("guard", {}))
    team = make_team(guard, lambda name, task: step.delay(None, name).id)

    @app.task(name="step", shared=False)
    def step(previous, agent):
        """Defined before the app is instrumented, and the rest after."""
        notes.incr("steps")
        result = team.agents[agent]("next")
        return None if isinstance(result, hopguard.Handoff) else result

    hopguard.instrument(app, guard, **options)

    def task(**options):
        return lambda fn: app.task(name=fn.__name__, shared=False, **options)(fn)

    @task()
    def own_request(previous, agent):
        return guard.run(agent, "other words")

    @task()
    def tighten(previous):
        with guard.request("") as request:
            request.add_constraint({"id": "LATE", "forbids": "erase"})

    @task(bind=True)
    def flaky(self, failures, countdown=0):
        with guard.request("") as request:
            seen = team.careful("try")
            if self.request.retries < failures:
                request.add_constraint({"id": f"TRY{self.request.retries}"})
                raise self.retry(countdown=countdown)
            return {**seen, "hops": request.hops}

    @task(bind=True, autoretry_for=(Exception,), max_retries=None, default_retry_delay=0)
    def stubborn(self, agent):
        notes.incr(f"tries:{self.request.id}")
        return team.agents[agent]("try")

    @task(bind=True)
    def slow(self):
        with guard.request("") as request:
            seen = team.careful("try")
            if notes.rpush(f"pids:{self.request.id}", os.getpid()) == 1:
                time.sleep(60)
            return {**seen, "hops": request.hops}

    @task(bind=True)
    def replaced(self, previous):
        team.witness("first")
        raise self.replace(step.s(None, "careful"))

    @task()
    def queued_errback(task_id):
        notes.rpush(f"errbacks:{task_id}", str(team.careful("sorry")["constraints"]))

    @task()
    def inline_errback(request, error, traceback):
        notes.rpush(f"errbacks:{request.id}", str(team.careful("sorry")["constraints"]))

    class Audited(Task):
        def __call__(self, *args, **kwargs):
            return {"audited": super().__call__(*args, **kwargs)}

    @task(base=Audited, bind=True)
    def audited(self):
        return [self.request.id, team.careful("try")["constraints"]]

    app.guard, app.team, app.notes = guard, team, notes
    return app


if "REDIS" in os.environ:
    app = make_app(
        os.environ["REDIS"],
        store=os.environ.get("STORE"),
        require_envelope="REQUIRE" in os.environ,
        max_age=float(os.environ.get("MAX_AGE", 86400)),
    )

    if "VISIBILITY" in os.environ:
        app.conf.broker_transport_options = {"visibility_timeout": int(os.environ["VISIBILITY"])}

    @shared_task(name="shared")
    def shared():
        return app.team.careful("try")
