"""One web app with many users, and the work that outlasts a call."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
from cryptography.fernet import Fernet
from fastapi import BackgroundTasks, Depends, FastAPI, Request
from fastapi.testclient import TestClient

import hopguard
from hopguard import ConfigurationError, Guard, NoRequest, ToolBlocked
from tests.pages import run_page
from tests.watching import TEXT

NO_REFUND = [{"id": "C1", "forbids": "refund"}]


def refunder(guard):
    tool = guard.tool(lambda: "refunded", name="refund")

    def refund():
        try:
            return tool()
        except ToolBlocked:
            return "blocked"

    return refund


@contextmanager
def served(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, loop="asyncio", http="h11", log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_the_page_runs(tmp_path):
    assert run_page("docs/web.md", tmp_path)


def test_two_users_on_one_connection_share_no_constraint_and_no_trace(telemetry):
    guard, over = telemetry.guard(), threading.Event()
    app, refund = hopguard.instrument(FastAPI(), guard), refunder(guard)

    async def open_request(user: str):
        with guard.request(user, constraints=NO_REFUND if user == "ann" else []) as request:
            yield request

    opened = Depends(open_request)

    @app.post("/")
    async def chat(call: Request, later: BackgroundTasks, request=opened):
        await call.body()  # a long one makes the server read on in this task's context
        later.add_task(over.wait, 60)
        return refund(), request.trace_id

    with served(app) as client:
        ann = client.post("/?user=ann", content=b"x" * 1_000_000).json()
        bo = client.post("/?user=bo").json()
        over.set()
    assert (ann[0], bo[0]) == ("blocked", "refunded") and ann[1] != bo[1]


def test_a_request_that_middleware_opens_around_the_app_holds():
    guard, inner = Guard(max_hops=3), FastAPI()
    inner.get("/")(refunder(guard))
    inner = hopguard.instrument(inner, guard)

    async def app(scope, receive, send):
        with guard.request(TEXT, constraints=NO_REFUND):
            await inner(scope, receive, send)

    assert TestClient(app).get("/").json() == "blocked"


def test_with_no_keys_an_envelope_is_refused_and_none_can_be_required():
    app = hopguard.instrument(FastAPI(), Guard(max_hops=3))
    app.get("/")(lambda: "ok")
    answer = TestClient(app).get("/", headers={"hopguard-envelope": "hg1.abcd"})
    assert answer.status_code == 400 and "Guard(keys=" in answer.text
    with pytest.raises(ConfigurationError, match="keys"):
        hopguard.instrument(FastAPI(), Guard(max_hops=3), require_envelope=True)


@pytest.mark.parametrize("required", [True, False])
def test_a_sync_dependency_is_named_as_the_cause(required, caplog):
    guard = Guard(max_hops=3, require_request=required)
    app = hopguard.instrument(FastAPI(), guard)

    def open_request():
        with guard.request(TEXT, constraints=NO_REFUND):
            yield

    app.get("/", dependencies=[Depends(open_request)])(refunder(guard))
    if required:
        with pytest.raises(NoRequest, match="dependency that opens the request must be `async"):
            TestClient(app).get("/")
    else:
        TestClient(app).get("/")
    assert "dependency that opens it must be `async def`" in caplog.text


def after_the_response(work, **options):
    """Call a service that starts ``work(guard, refund)`` in a task, which waits for the reply."""
    keys, tasks = [Fernet.generate_key()], []
    near, far = Guard(max_hops=3, keys=keys), Guard(max_hops=3, keys=keys, **options)
    app, answered = hopguard.instrument(FastAPI(), far), asyncio.Event()

    async def later():
        await answered.wait()
        return await work(far, refunder(far))

    @app.post("/")
    async def start():
        tasks.append(asyncio.create_task(later()))

    async def main():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a.invalid")
        hopguard.instrument(client, near, hosts=["a.invalid"])
        with near.request(TEXT, constraints=NO_REFUND):
            await client.post("/")
        answered.set()
        return await tasks[0]

    return asyncio.run(main())


@pytest.mark.parametrize("where", ["task", "thread"])
def test_work_after_the_response_keeps_the_callers_constraints(where):
    async def work(guard, refund):
        job = guard.workflow(lambda task: refund())
        if where == "task":
            return job("Later.")
        return await asyncio.get_running_loop().run_in_executor(None, job, "Later.")

    assert after_the_response(work) == "blocked"


def test_so_do_agents_and_tools_that_need_no_request():
    async def work(guard, refund):
        agent = guard.agent(lambda task: refund(), name="billing")
        return refund(), agent("One."), agent("Two.")

    assert after_the_response(work, require_request=False) == ("blocked",) * 3


def test_a_worker_that_the_call_started_serves_others_and_is_warned(caplog):
    async def work(guard, refund):
        return [guard.workflow(lambda task: refund())(job) for job in ("Ann's", "Bo's", "Cy's")]

    assert after_the_response(work) == ["blocked", "refunded", "refunded"]
    assert caplog.text.count("only its first keeps") == 1
