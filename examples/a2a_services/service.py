"""An A2A agent that passes on whatever isn't a refund. run.py starts two, which ask each other."""

import os

import httpx
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_message_text, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Role, SendMessageRequest
from starlette.applications import Starlette

import hopguard

NAME, URL, PEER = os.environ["NAME"], os.environ["URL"], os.environ["PEER"]

# Loose limits and no constraints: each request brings its own.
guard = hopguard.Guard(name=NAME, max_hops=20, keys=[os.environ["HOPGUARD_KEY"]])


@guard.tool
def refund() -> str:
    return "Refunded."


class Clerk(AgentExecutor):
    async def execute(self, context, event_queue):
        # The guard has put the user's own words back ahead of the caller's summary.
        answer = refund() if "Refund" in context.get_user_input() else await pass_on()
        await event_queue.enqueue_event(new_text_message(answer))

    async def cancel(self, context, event_queue):
        raise NotImplementedError


async def pass_on() -> str:
    config = ClientConfig(httpx_client=httpx.AsyncClient(timeout=60))
    async with hopguard.instrument(await create_client(PEER, config), guard) as peer:
        message = new_text_message("This one is yours.", role=Role.ROLE_USER)
        events = [event async for event in peer.send_message(SendMessageRequest(message=message))]
    return get_message_text(events[-1].message)


card = AgentCard(
    name=NAME,
    description="Refunds orders.",
    version="1",
    default_input_modes=["text/plain"],
    default_output_modes=["text/plain"],
    skills=[{"id": "refund", "name": "Refund", "description": "Refunds one.", "tags": ["orders"]}],
    supported_interfaces=[
        AgentInterface(url=URL, protocol_binding="JSONRPC", protocol_version="1.0")
    ],
    capabilities=AgentCapabilities(streaming=True),
)
executor = hopguard.instrument(Clerk(), guard, name=NAME)
handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
app = Starlette(routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")])
