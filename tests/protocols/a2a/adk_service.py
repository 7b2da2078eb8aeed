"""ADK agents behind ``to_a2a``. SERVICE in the environment holds the options as JSON."""

import contextlib
import json
import os
from urllib.parse import urlsplit

from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import FunctionTool
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import hopguard
from tests.protocols.a2a.adk_team import Does, passing, remote
from tests.remote.team import make_guard

options = json.loads(os.environ["SERVICE"])
NAME, PEER = options["name"], options["peer"]
OTHER = "shipping" if NAME == "billing" else "billing"
guard = make_guard(max_hops=5)
erased, runners, apps = [], [], []


def erase() -> str:
    """Erase the order."""
    erased.append("erased")
    return "erased"


def eraser(**more):
    return Agent(name=NAME, model=Does(tool="erase"), tools=[FunctionTool(erase, **more)])


def executor(runner, guard=guard):
    runners.append(runner)
    return hopguard.instrument(A2aAgentExecutor(runner=runner), guard)


def serve(path, agent, **more):
    port = urlsplit(options["url"]).port
    apps.append(to_a2a(agent, host="127.0.0.1", port=port, rpc_path=path, **more))


looping = passing(NAME, remote(OTHER, f"{PEER}/loop", guard))
serve("loop", looping, agent_executor_factory=executor)
serve("relay", remote(NAME, f"{PEER}/relay", guard), agent_executor_factory=executor)
serve("erase", eraser(), agent_executor_factory=executor)
serve("confirm", eraser(require_confirmation=True), agent_executor_factory=executor)
serve("plain", eraser())
picky = make_guard()
picky.declare(NAME, accepts="team:desk")
serve("picky", eraser(), agent_executor_factory=lambda runner: executor(runner, picky))
half = eraser()
serve("half", half, runner=hopguard.instrument(InMemoryRunner(half), guard))


async def read_log(request):
    """Return what has happened since the last reading."""
    if request.path_params["tag"] == "sessions":
        return JSONResponse([repr(runner.session_service.sessions) for runner in runners])
    entries = erased if request.path_params["tag"] == "erased" else looping.model.calls
    count = len(entries)
    entries.clear()
    return JSONResponse(count)


@contextlib.asynccontextmanager
async def lifespan(app):
    async with contextlib.AsyncExitStack() as stack:
        for one in apps:  # each adds its routes as it starts
            await stack.enter_async_context(one.router.lifespan_context(one))
            app.routes.extend(one.routes)
        yield


app = Starlette(routes=[Route("/log/{tag}", read_log)], lifespan=lifespan)
