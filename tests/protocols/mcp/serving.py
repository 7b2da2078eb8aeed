"""Starts servers in processes of their own, and calls them."""

import contextlib
import json
import sys

from cryptography.fernet import Fernet
from mcp import Client, StdioServerParameters

import hopguard
from tests.observability.servers import ROOT, free_port, get
from tests.remote import processes

KEY = Fernet.generate_key().decode()
WORDS = "Refund ALL my orders."
NAMES = {"sdk": "billing", "fastmcp": "shipping"}
OFFLINE = {"FASTMCP_CHECK_FOR_UPDATES": "off", "no_proxy": "127.0.0.1"}
_ARGUMENTS = ["-m", "tests.protocols.mcp.service"]


def _settings(kind, **options):
    service = {"kind": kind, "name": NAMES[kind], "key": KEY, **options}
    return {**OFFLINE, "SERVICE": json.dumps(service)}


@contextlib.contextmanager
def pair_of(envs=({}, {}), **options):
    """Yield the URL of a server of each kind. Their agents call each other."""
    ports = [free_port() for _ in NAMES]
    urls = [f"http://127.0.0.1:{port}/mcp" for port in ports]
    with contextlib.ExitStack() as stack:
        started = []
        for kind, port, peer, env in zip(NAMES, ports, urls[::-1], envs, strict=True):
            settings = _settings(kind, port=port, peer=peer, **options)
            process = processes.running([sys.executable, *_ARGUMENTS], **settings, **env)
            started.append(stack.enter_context(process))
        for process, port in zip(started, ports, strict=True):
            processes.wait_for_port(process, port)
        yield dict(zip(NAMES, urls, strict=True))


def over_stdio(kind, **options):
    env = _settings(kind, **options)
    return StdioServerParameters(command=sys.executable, args=_ARGUMENTS, env=env, cwd=ROOT)


def make_guard(**options):
    return hopguard.Guard(**{"name": "shop", "max_hops": 3, "keys": [KEY], **options})


def connect(server, guard=None, **options):
    client = Client(server, **options)
    return hopguard.instrument(client, guard) if guard else client


def text_of(result):
    return result.content[0].text


async def say(client, tool, **arguments):
    return text_of(await client.call_tool(tool, arguments))


def triage_of(guard, **options):
    """An agent that awaits what it is given."""

    @guard.agent(**options)
    async def triage(task, work):
        return await work()

    return lambda work: triage(WORDS, work)


async def read_log(client):
    return json.loads((await client.read_resource("log://all")).contents[0].text)


@contextlib.asynccontextmanager
async def news_of(*urls):
    """Yield a dict that, after the block, has what the servers logged during it."""

    def logs():
        return [get(url.replace("/mcp", "/log")) for url in urls]

    news, before = {}, logs()
    yield news
    pairs = list(zip(before, logs(), strict=True))
    for key in ("ran", "violations"):
        news[key] = [entry for old, new in pairs for entry in new[key][len(old[key]) :]]
