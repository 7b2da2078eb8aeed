"""A FastAPI service with the whole team. SERVICE in the environment holds its options as JSON."""

import asyncio
import collections
import json
import os
from typing import Annotated

import httpx
import redis
from fastapi import Body, FastAPI
from fastapi.responses import RedirectResponse, StreamingResponse

import hopguard
from tests.remote.team import facts, make_guard, make_team

options = json.loads(os.environ["SERVICE"])
if name := options.get("traced_as"):
    hopguard.telemetry.setup(name)
store = redis.Redis.from_url(options["store"]) if "store" in options else None
guard = make_guard(store=store, **options.get("guard", {}))
peer = options.get("peer", "http://127.0.0.1")
client = hopguard.instrument(httpx.Client(base_url=peer, trust_env=False), guard, hosts=[peer])
async_client = httpx.AsyncClient(base_url=peer, trust_env=False, timeout=60)
hopguard.instrument(async_client, guard, hosts=[peer])
team = make_team(guard, lambda name, task: client.post(f"/agents/{name}", json=task).json())
app = hopguard.instrument(FastAPI(), guard, **options.get("asgi", {}))
calls = collections.Counter()
Task = Annotated[str, Body()]


@app.post("/agents/{name}")
def run(name: str, task: Task):
    calls[name] += 1
    return team.agents[name](task)


@app.post("/read")
def read(page: Task):
    return team.read(page)


@app.post("/own-request/{name}")
def run_in_own_request(name: str, task: Task):
    with guard.request(task):
        return team.agents[name](task)


@app.post("/tighten")
def tighten():
    with guard.request("") as request:
        request.add_constraint({"id": "LATE", "forbids": "erase"})


@app.get("/calls")
def count():
    return sum(calls.values())


@app.post("/redirect")
def redirect(to: str):
    return RedirectResponse(to)


@guard.agent
async def narrator(task):
    for step in task.rsplit("\n", 1)[-1].split(","):
        await asyncio.sleep(0)
        if step == "bounce":
            await asyncio.to_thread(team.triage, "go")
        if step == "swallow":
            await asyncio.to_thread(team.careless, "go")
        yield json.dumps(team.careful("go") if step == "erase" else facts()) + "\n"


@app.post("/stream")
async def stream(task: Task):
    return StreamingResponse(narrator(task))


@guard.agent
async def relay(task):
    await asyncio.sleep(0)
    streamed = await async_client.post("/stream", json="tell,tell")
    return [facts(), *map(json.loads, streamed.text.splitlines())]


@app.post("/chat")
async def chat(text: Task):
    async with guard.request(text, constraints=[{"id": text}]):
        return await relay(text)
