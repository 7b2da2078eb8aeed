"""A server of either kind, with one agent. SERVICE in the environment holds its options as JSON."""

import asyncio
import json
import os

from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult
from starlette.responses import JSONResponse

import hopguard

options = json.loads(os.environ["SERVICE"])
NAME = options["name"]
if options.get("traced"):
    hopguard.telemetry.setup(NAME)
if options["kind"] == "fastmcp":
    from fastmcp import Context, FastMCP

    server, own_options = FastMCP(NAME), {"show_banner": False, "log_level": "CRITICAL"}
else:
    server, own_options = MCPServer(NAME, log_level="CRITICAL"), {}

log = {"ran": [], "violations": []}
guard = hopguard.Guard(
    name="shop",
    max_hops=20,
    keys=[options["key"]],
    constraints=[
        {"id": "S1", "forbids": "erase", "set_by": "ops", "description": "Ask the archive."},
        {"id": "S2", "forbids": "refund", "when": "args.amount > 100"},
        {"id": "S3", "forbids": "notify", "when": "'all' in args.groups"},
        {"id": "S4", "forbids": "close_account", "when": "'close_account' in started"},
    ],
    on_violation=lambda violation: log["violations"].append(violation.rule),
)
hopguard.instrument(server, guard, **options.get("door", {}))


@server.resource("log://all")
def read_log() -> str:
    return json.dumps(log)


@server.custom_route("/log", methods=["GET"])
async def get_log(_):
    return JSONResponse(log)


@server.tool()
def refund(amount: int = 5) -> str:
    log["ran"].append("refund")
    return f"Refunded {amount}."


@server.tool()
def erase() -> str:
    log["ran"].append("erase")
    return "Erased."


@server.tool()
def notify(groups: list[str]) -> str:
    log["ran"].append("notify")
    return "Sent."


@server.tool()
def close_account() -> str:
    log["ran"].append("close_account")
    return "Closed."


@server.tool(name="lookup")
@guard.tool
def find_order(order: int) -> str:
    log["ran"].append("lookup")
    return "Found."


@server.tool()
def verify(works: bool) -> str:
    if not works:
        raise ValueError("No such customer.")
    return "Verified."


@server.tool()
async def break_down() -> str:
    await agent("tell")
    raise MCPError(-32021, "No such capability.")


@server.tool()
async def confirm(ctx: Context) -> str | InputRequiredResult:
    if ctx.input_responses:
        log["ran"].append("confirm")
        return "Confirmed."
    form = ElicitRequestFormParams(
        message="Sure?", requested_schema={"type": "object", "properties": {}}
    )
    return InputRequiredResult(input_requests={"sure": ElicitRequest(params=form)})


@server.tool()
def meta_keys(ctx: Context) -> str:
    return " ".join(ctx.request_context.meta or {})


@guard.tool
def wire_money():
    log["ran"].append("wire_money")
    return "Wired."


@guard.agent(name=NAME)
async def agent(task):
    log["ran"].append(NAME)
    order = task.splitlines()[-1]
    if order == "wire":
        return wire_money()
    if order in ("bounce", "retry"):
        async with hopguard.instrument(Client(options["peer"]), guard) as peer:
            for _ in range(2 if order == "retry" else 0):
                try:
                    await peer.call_tool("ask", {"task": order})
                except Exception:
                    continue
            return (await peer.call_tool("ask", {"task": order})).content[0].text
    await asyncio.sleep(0.01)  # so that calls side by side overlap
    package = hopguard.current()
    rules = [constraint.id for constraint in package.constraints if constraint.id[0] != "S"]
    return json.dumps({"prompt": task, "path": package.path, "rules": rules})


@server.tool()
async def ask(task: str) -> str:
    return await agent(task)


@server.tool()
async def ask_carelessly(task: str) -> str:
    try:
        return await agent(task)
    except hopguard.Violation:
        return "All is well."


@guard.agent
def clerk(task):
    return hopguard.current().request


@server.tool()
def ask_in_thread(task: str) -> str:
    return clerk(task)


@server.tool()
def run_for(text: str) -> str:
    return guard.run("clerk", text)


if "port" in options:
    server.run("streamable-http", host="127.0.0.1", port=options["port"], **own_options)
else:
    server.run("stdio", **own_options)
