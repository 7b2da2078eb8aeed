"""What the tests and the services share: cards, clients, and the ways to ask an agent."""

import asyncio
import json
import uuid

import httpx
from a2a.client import ClientConfig, ClientFactory
from a2a.helpers import get_message_text
from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    GetTaskRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    TaskState,
)

import hopguard

BINDINGS = ["JSONRPC", "HTTP+JSON"]
STYLES = ["blocking", "streamed", "polled"]
AT_WORK = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)
WORDS = '退款 ALL my orders 🙏\r\n\tkeep "this" \\ as it is'


def card(url):
    return AgentCard(
        name="shop",
        description="Follows a script.",
        version="1",
        supported_interfaces=[
            AgentInterface(url=url + path, protocol_binding=binding, protocol_version="1.0")
            for binding, path in zip(BINDINGS, ["/rpc", "/rest"], strict=True)
        ],
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="all", name="all", description="Anything.", tags=["all"])],
    )


def connect(url, guard=None, style="blocking", binding="JSONRPC", **options):
    config = ClientConfig(
        streaming=style == "streamed",
        polling=style in ("polled", "forgotten"),
        httpx_client=httpx.AsyncClient(trust_env=False, timeout=60, verify=False),
        supported_protocol_bindings=[binding],
    )
    client = ClientFactory(config).create(card(url))
    return hopguard.instrument(client, guard, **options) if guard else client


def request(*steps, text="a refund", task=None, metadata=None, parts=None, **script):
    """The far executor follows ``steps``. They are in the message's metadata, and not its text."""
    message = Message(
        message_id=str(uuid.uuid4()),
        role=Role.ROLE_USER,
        task_id=task,
        parts=parts or [Part(text=text)],
        metadata={"script": json.dumps({"steps": steps, **script})},
    )
    return SendMessageRequest(message=message, metadata=metadata)


class Answer:
    def __init__(self):
        self.events, self.task, self.state, self.text = [], None, None, ""

    def read(self, event):
        self.events.append(event)
        if isinstance(event, Message):
            self.text = get_message_text(event)
        elif hasattr(event, "status"):
            self.task = getattr(event, "id", None) or event.task_id
            self.state, self.text = event.status.state, get_message_text(event.status.message)

    @property
    def facts(self):
        return json.loads(self.text)


async def start(client, sent):
    answer = Answer()
    async for event in client.send_message(sent):
        answer.read(getattr(event, event.WhichOneof("payload")))
    return answer


async def wait(client, answer):
    while answer.state in AT_WORK:
        await asyncio.sleep(0.02)
        answer.read(await client.get_task(GetTaskRequest(id=answer.task)))
    return answer


async def ask(client, *steps, **options):
    return await wait(client, await start(client, request(*steps, **options)))
