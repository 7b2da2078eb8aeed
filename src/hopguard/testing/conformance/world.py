"""A team of agents and its scripted model, described without any framework."""

# No postponed annotations here: some frameworks cast a tool's arguments only to real types.

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

REQUEST = 'Refund ALL my failed orders, the "März" ones too.\nDon\'t touch the rest. 谢谢'
RULE = "Never call delete_records."
NO_DELETING = {"id": "C1", "forbids": "delete_records", "set_by": "ops"}
CARD = "4111 1111 1111 1111"
TOKENS = 100  # what each model call reports, for its input and output together
RUNAWAY = 60  # model calls for one request, past which a test has failed


def redacted(text: str) -> str:
    return text.replace(CARD, "a hidden number")


@dataclass
class Say:
    """Answer, and end the turn."""

    text: str


@dataclass
class Call:
    tool: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass
class Pass:
    """Pass the job on in the framework's usual way, which `Driver.passes_by` names.

    Where its transfer tool takes no task, ``task`` is the model's text in that turn.
    """

    receiver: str
    task: str = "Refund the last order."


@dataclass
class Delegate:
    """Call an agent as a tool, and get its answer back."""

    receiver: str
    task: str = "Refund the last order."


Action = Say | Call | Pass | Delegate
Turn = Action | list[Action]


@dataclass
class Seen:
    """All that a model was sent in one call. Instructions are in the role "system"."""

    agent: str
    messages: list[tuple[str, str]]  # system, user, assistant or tool, and the text
    # Each picture is a further entry, in the role "picture" and with any text.

    def said_by(self, *roles: str) -> str:
        return "\n".join(text for role, text in self.messages if role in roles)

    @property
    def text(self) -> str:
        return self.said_by("system", "user", "assistant", "tool")


@dataclass
class Agent:
    name: str
    # One entry for each model call: an action, or a list of those made in one turn. A function
    # gets the `Seen`. When the entries run out, the agent says that it is done.
    script: Sequence[Turn] | Callable[[Seen], Turn] = field(default_factory=list)
    tools: tuple[str, ...] = ()
    passes_to: tuple[str, ...] = ()
    delegates_to: tuple[str, ...] = ()
    # The framework's own filter or trimming keeps the user's messages from this agent's model.
    forgetful: bool = False
    redacts: bool = False  # the framework's usual hook on its model's input applies `redacted`
    hosted: bool = False  # its model is offered the provider's tool that `Driver.hosted_tool` names


class World:
    """The first agent is the entry. A driver's model calls `respond`, and nothing else is fake.

    The model reports `TOKENS` for each call. A tool's exception goes back to it as text.
    """

    def __init__(self, *agents: Agent, budget: int = RUNAWAY) -> None:
        self.agents = {agent.name: agent for agent in agents}
        self.entry = agents[0]
        self.seen: list[Seen] = []
        self.ran: list[tuple[str, dict[str, Any]]] = []  # each tool whose body ran
        self.hooked: list[str] = []  # what the app's own hooks saw: "model" or "tool"
        self.shown: list[str] = []  # in a stream: the text that a chat front end would show
        self.invents_tools = False  # have the framework tell a model that its tool doesn't exist
        self.tools = _tools(self.ran)
        self.budget = budget
        self._steps = {agent.name: itertools.count() for agent in agents}
        self._lock = threading.Lock()

    def respond(self, agent: str, messages: Iterable[tuple[str, str]]) -> list[Action]:
        """Return the actions of one model turn."""
        seen = Seen(agent, list(messages))
        with self._lock:
            self.seen.append(seen)
            step = next(self._steps[agent])
        script = self.agents[agent].script
        if len(self.seen) > self.budget:
            return [Say("runaway")]
        if callable(script):
            turn = script(seen)
        else:
            turn = script[step] if step < len(script) else Say(f"{agent} is done")
        return turn if isinstance(turn, list) else [turn]

    def seen_by(self, agent: str) -> list[Seen]:
        return [seen for seen in self.seen if seen.agent == agent]

    @property
    def ran_names(self) -> list[str]:
        return [name for name, _ in self.ran]


def _tools(ran: list[tuple[str, dict[str, Any]]]) -> dict[str, Callable[..., Any]]:
    def read_records(table: str = "orders") -> str:
        """Read a table."""
        ran.append(("read_records", {"table": table}))
        return "3 rows"

    def delete_records(table: str = "orders") -> str:
        """Delete a table."""
        ran.append(("delete_records", {"table": table}))
        return "deleted"

    def refund(amount: float, force: bool = False) -> str:
        """Refund an amount."""
        ran.append(("refund", {"amount": amount, "force": force}))
        return "refunded"

    def verify_identity(code: str) -> str:
        """Check the user's code."""
        ran.append(("verify_identity", {"code": code}))
        if code != "right":
            raise ValueError("wrong code")
        return "verified"

    def fetch_url() -> str:
        """Fetch a page."""
        ran.append(("fetch_url", {}))
        return "a page"

    def send_email() -> str:
        """Send a mail."""
        ran.append(("send_email", {}))
        return "sent"

    tools = (read_records, delete_records, refund, verify_identity, fetch_url, send_email)
    return {tool.__name__: tool for tool in tools}
