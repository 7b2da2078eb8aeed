"""The middleware's less common paths, in this process."""

import asyncio

import httpx
import pytest
import redis
from fastapi import BackgroundTasks, FastAPI, WebSocket
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

import hopguard
from hopguard import ConfigurationError, Guard, Handoff, HopLimitExceeded, ToolBlocked, Violation
from hopguard.adapters import Run
from tests.remote.team import LONG_WORDS, NO_ERASING, OTHER_KEY, WORDS, make_guard, make_team


def service(guard, **options):
    team, app = make_team(guard), FastAPI()

    @app.post("/{name}")
    async def run(name: str):
        async with guard.request("its own"):
            return team.agents[name]("go")

    assert hopguard.instrument(app, guard, **options) is app
    app.state.team = team
    return app


def call(app, guard, *paths, text=WORDS, constraints=()):
    """Post to each path from inside one request. Returns the last response and the request."""

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            hopguard.instrument(client, guard, hosts=["far"])
            async with guard.request(text, constraints=constraints) as request:
                responses = [await client.post(f"http://far{path}") for path in paths]
        return responses[-1], request

    return asyncio.run(main())


def test_require_envelope_refuses_a_call_with_none():
    app = service(make_guard(), require_envelope=True)
    with TestClient(app) as client:
        response = client.post("/witness")
    assert response.status_code == 400
    assert "require_envelope=True" in response.json()["detail"]
    assert call(app, make_guard(), "/witness")[0].json()["request"] == WORDS


def test_any_asgi_callable_can_be_wrapped():
    guard = make_guard()
    team = make_team(guard)

    async def app(scope, receive, send):
        assert hopguard.current() is None
        await JSONResponse(team.careful("go"))(scope, receive, send)

    response, _ = call(hopguard.instrument(app, guard), make_guard(), "/", constraints=[NO_ERASING])
    assert (response.json()["erased"], response.json()["request"]) == (None, WORDS)


def test_the_apps_middleware_and_a_mounted_app_count_nothing_twice():
    guard, outer = make_guard(), FastAPI()
    outer.mount("/inner", service(guard))
    hopguard.instrument(outer, guard)

    @outer.middleware("http")
    async def in_another_task(request, call_next):
        return await call_next(request)

    response, request = call(outer, make_guard(), "/inner/witness", "/inner/careful")
    assert (response.json()["path"], request.hops) == (["witness", "careful"], 1)
    with pytest.raises(ToolBlocked):
        call(outer, make_guard(), "/inner/wiper", constraints=[NO_ERASING])


def test_the_apps_handler_may_answer_a_blocked_tool_but_not_hide_a_trip():
    app = service(make_guard())
    app.add_exception_handler(Violation, lambda *_: JSONResponse("sorry"))
    assert call(app, make_guard(), "/wiper", constraints=[NO_ERASING])[0].json() == "sorry"
    with pytest.raises(HopLimitExceeded):
        call(app, make_guard(max_hops=2), "/triage")


def test_a_background_task_is_still_in_the_request():
    app, seen = service(make_guard()), []

    @app.post("/work/later")
    def later(tasks: BackgroundTasks):
        tasks.add_task(lambda: seen.append(app.state.team.careful("go")))

    call(app, make_guard(), "/work/later", constraints=[NO_ERASING])
    assert (seen[0]["erased"], seen[0]["request"]) == (None, WORDS)


def test_a_services_own_constraints_do_not_bind_its_caller():
    app = service(make_guard(constraints=[NO_ERASING]))
    response, request = call(app, make_guard(), "/careful")
    assert (response.json()["erased"], request.constraints) == (None, ())


def test_a_reply_too_big_for_a_header_needs_the_store(redis_url):
    def far(**options):
        guard = make_guard(**options)
        app = service(guard)
        app.state.team.agents["long"] = guard.agent(
            lambda _: Handoff("back", task=LONG_WORDS), name="long"
        )
        return app

    store = redis.Redis.from_url(redis_url)
    response, request = call(far(store=store), make_guard(store=store), "/long")
    assert (response.status_code, request.hops) == (200, 1)
    with pytest.raises(ConfigurationError, match=r"Guard\(store="):
        call(far(), make_guard(), "/long")


def test_a_call_never_joins_the_envelope_of_the_task_that_began_it():
    """A server may start a connection's next request from inside the last one's `send`."""
    guard = make_guard()
    app = service(guard)

    @app.post("/pipelined/next")
    async def pipelined():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as plain:
            return (await asyncio.create_task(plain.post("http://far/witness"))).json()

    assert call(app, make_guard(), "/pipelined/next")[0].json()["request"] == "its own"


def test_a_frameworks_agent_that_calls_its_own_service_spends_hops():
    guard, app = make_guard(max_hops=3), FastAPI()
    client = httpx.AsyncClient(transport=httpx.ASGITransport(hopguard.instrument(app, guard)))
    hopguard.instrument(client, guard, hosts=["far"])

    @app.post("/")
    async def again():
        async def body():
            run.start_agent("support")
            await client.post("http://far/")

        run = Run(guard, "again")
        await run.call(body)

    with pytest.raises(HopLimitExceeded) as error:
        call(app, make_guard(), "/")
    assert error.value.path == ("support",) * 5


def test_a_websocket_is_in_its_envelope_or_refused():
    guard = make_guard()
    app = service(guard, require_envelope=True)

    @app.websocket("/talk")
    async def talk(socket: WebSocket):
        await socket.accept()
        await socket.send_json(app.state.team.witness("go"))

    with guard.request(WORDS) as request:
        token = request.snapshot()
    client = TestClient(app)
    with client.websocket_connect("/talk", headers={"hopguard-envelope": token}) as socket:
        assert socket.receive_json()["request"] == WORDS
    for headers in ({}, {"hopguard-envelope": token[:-4]}):
        with pytest.raises(WebSocketDisconnect), client.websocket_connect("/talk", headers=headers):
            pass


def test_observe_mode_records_and_stops_nothing(caplog):
    seen = []
    app = service(make_guard(mode="observe", on_violation=seen.append))
    response, _ = call(app, make_guard(mode="observe"), "/wiper", constraints=[NO_ERASING])
    assert response.json() == "erased"
    response, _ = call(app, make_guard(mode="observe", keys=[OTHER_KEY]), "/witness")
    assert response.json()["request"] == "its own"
    assert [error.rule for error in seen] == ["tool_blocked", "envelope_rejected"]
    response, _ = call(app, make_guard(mode="observe"), "/witness", text=LONG_WORDS)
    assert response.json()["request"] == "its own"
    assert "Guard(store=" in caplog.text


def test_an_observing_caller_gets_the_refusal_as_a_response():
    response, request = call(service(make_guard(max_hops=1)), make_guard(mode="observe"), "/triage")
    assert response.status_code == 403
    assert [(error.rule, error.mode) for error in request.violations] == [("hop_limit", "observe")]


def test_misuse_is_named():
    with pytest.raises(ConfigurationError, match=r"Guard\(keys="):
        hopguard.instrument(FastAPI(), Guard(max_hops=1), require_envelope=True)
    with pytest.raises(ConfigurationError, match="already instrumented"):
        hopguard.instrument(service(make_guard()), make_guard())
    with pytest.raises(ConfigurationError, match="hosts"):
        hopguard.instrument(httpx.Client(), make_guard())
