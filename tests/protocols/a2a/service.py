"""One scripted executor, served under several guards. SERVICE holds the options as JSON."""

import asyncio
import collections
import contextlib
import json
import os

import grpc
import redis
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler, GrpcHandler, LegacyRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import Part, TaskState
from a2a.types.a2a_pb2_grpc import add_A2AServiceServicer_to_server
from a2a.utils.errors import InvalidParamsError
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import hopguard
from tests.protocols.a2a.calling import ask, card, connect, request, start
from tests.remote.team import make_guard

options = json.loads(os.environ["SERVICE"])
NAME, URL, PEER = options["name"], options["url"], options["peer"]
if options.get("traced"):
    hopguard.telemetry.setup(NAME)
log = collections.defaultdict(list)  # by the script's `tag`
gates = collections.defaultdict(asyncio.Event)
handlers, background = {}, set()
MOST_RUNS = 12  # ends a loop that the guard has failed to stop


class Scripted(AgentExecutor):
    def __init__(self, guard, path):
        self.guard, self.path = guard, path

        def erase():
            return "erased"

        def look():
            return "seen"

        self.erase, self.look = (guard.tool(fn) if guard else fn for fn in (erase, look))

    async def execute(self, context, event_queue):
        script = json.loads(dict(context.message.metadata).get("script", '{"steps": []}'))
        steps, tag = script["steps"], script.get("tag")
        log[tag].append("ran")
        if "message" in steps:
            self.look()
            return await event_queue.enqueue_event(new_text_message(self.facts(context)))
        if "crash early" in steps:
            self.look()
            raise ValueError("No database.")
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        for step in steps:
            if step == "pause":
                return await task.requires_input(task.new_agent_message([Part(text="Which?")]))
            if step == "leave":
                return None
            await self.take(step, script, task)
        if "report erase" in steps:
            return None
        await task.complete(task.new_agent_message([Part(text=self.facts(context))]))
        if "linger" in steps:
            await gates[tag].wait()

    async def take(self, step, script, task):
        tag = script.get("tag")
        if step in ("erase", "look"):
            log[tag].append(getattr(self, step)())
        elif step == "model":
            self.guard.count_model_call(tokens=10)
        elif step == "crash":
            raise ValueError("No database.")
        elif step == "object":
            raise InvalidParamsError("No such order.", data={"order": "7"})
        elif step == "wait":
            await gates[tag].wait()
        elif step == "sign in":
            await task.requires_auth()
        elif step == "stray":
            self.guard.agent(lambda task: hopguard.Handoff("card 4242"), name="clerk")("go")
        elif step == "quote stray":
            try:
                await self.take("stray", script, task)
            except hopguard.Violation as error:
                await task.add_artifact([Part(text=str(error))])
        elif step == "report erase":
            try:
                self.erase()
            except Exception as error:
                await task.failed(task.new_agent_message([Part(text=f"card 4242: {error}")]))
        elif step == "erase later":
            background.add(asyncio.ensure_future(self.erase_later(tag)))
        elif step == "clerk":
            with self.guard.request("The endpoint's own words."):
                log[tag].append(self.guard.agent(lambda task: task, name="clerk")("go"))
        elif step == "bounce" and len(log[tag]) < MOST_RUNS:
            await self.bounce(script)

    async def erase_later(self, tag):
        await gates[tag].wait()
        try:
            with self.guard.request("Erase it."):
                log[tag].append(self.erase())
        except hopguard.Violation as error:
            log[tag].append(error.rule)

    async def bounce(self, script):
        style, script = script["style"], dict(script)
        steps = script.pop("steps")
        url, proxy = PEER + self.path, script.get("proxy", False)
        async with connect(url, self.guard, style, script["binding"], proxy=proxy) as peer:
            if style == "forgotten":
                return await start(peer, request(*steps, **script))
            if script.get("pausing"):
                paused = await ask(peer, "pause")
                assert paused.state == TaskState.TASK_STATE_INPUT_REQUIRED
                return await ask(peer, *steps, task=paused.task, **script)
            for _ in range(script.get("retries", 0)):
                with contextlib.suppress(Exception):
                    return await ask(peer, *steps, **script)
            return await ask(peer, *steps, **script)

    def facts(self, context):
        package = hopguard.current()
        return json.dumps(
            {
                "input": context.get_user_input(),
                "parts": [MessageToDict(part) for part in context.message.parts],
                "metadata": sorted(context.metadata),
                "extensions": sorted(context.requested_extensions),
                "request": package and package.request,
                "earlier": package and package.earlier,
                "path": package and package.path,
            }
        )

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def agent(path, guard, handler=DefaultRequestHandler, tasks=None, **instrument):
    executor, own_card = Scripted(guard, path), card(URL + path)
    if guard:
        executor = hopguard.instrument(executor, guard, **{"name": NAME, **instrument})
    handler = handler(executor, tasks or InMemoryTaskStore(), own_card)
    handlers[path] = handler
    routes = [
        *create_agent_card_routes(own_card),
        *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True),
        *create_rest_routes(handler, path_prefix="/rest"),
    ]
    return Mount(path, routes=routes)


def watched(**more):
    return make_guard(on_violation=lambda error: log["violations"].append(error.rule), **more)


def picky(**more):
    guard = make_guard(**more)
    guard.declare(NAME, accepts="team:desk")
    return guard


async def read_log(request):
    return JSONResponse(log[request.path_params["tag"]])


async def open_gate(request):
    gates[request.path_params["tag"]].set()
    return JSONResponse(None)


@contextlib.asynccontextmanager
async def with_grpc(app):
    """Serve /agent over gRPC too. The log has the port."""
    server = grpc.aio.server()
    add_A2AServiceServicer_to_server(GrpcHandler(handlers["/agent"]), server)
    log["grpc"].append(server.add_insecure_port("127.0.0.1:0"))
    await server.start()
    yield
    await server.stop(0)


# Guards that share only a task store, and perhaps Redis, as a service's replicas do.
shared_tasks = InMemoryTaskStore()
store = redis.Redis.from_url(options["store"]) if "store" in options else None
in_header = make_guard()
app = Starlette(
    lifespan=with_grpc,
    routes=[
        Route("/log/{tag}", read_log),
        Route("/open/{tag}", open_gate),
        agent("/agent", watched()),
        agent("/plain", None),
        agent("/strict", watched(), require_envelope=True),
        agent("/short", watched(max_hops=3)),
        agent("/kind", watched(max_hops=3, fallback_message="Please call us.")),
        agent("/observing", watched(mode="observe")),
        agent("/keyless", hopguard.Guard(max_hops=3)),
        agent("/picky/kind", picky(corrections=1)),
        agent("/picky", picky()),
        agent("/unnamed", make_guard(), name=None),
        agent("/correcting", make_guard(corrections=1)),
        agent("/legacy", watched(), LegacyRequestHandler),
        agent("/replica1", make_guard(store=store), tasks=shared_tasks),
        agent("/replica2", make_guard(store=store), tasks=shared_tasks),
        Mount("/http", hopguard.instrument(Starlette(routes=[agent("/a", in_header)]), in_header)),
    ],
)
