"""The handles on a framework's running agent, and on a tool that it calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.trace import Span

from hopguard._runtime.agent import ActiveAgent
from hopguard._runtime.tool import GatedCall
from hopguard.core.gate import check_ungated
from hopguard.core.records import Handoff, HandoffPackage
from hopguard.core.schemas import from_schema

if TYPE_CHECKING:
    from hopguard.adapters._kit.handles import Run

Schema = Mapping[str, Any] | Callable[[], Mapping[str, Any] | None] | None


class AgentRun:
    """An agent in control, from `Run.start_agent`."""

    def __init__(
        self, run: Run, active: ActiveAgent, parent: Context | None, received: int | None
    ) -> None:
        self.run = run
        self.name = active.turn.agent
        self.tools: list[ToolRun] = []
        """Its calls that are running."""
        self._active = active
        self._turn = active.turn
        self._parent = parent
        self._received = received

    @property
    def trace_context(self) -> Context | None:
        return self._active.trace_context

    @property
    def package(self) -> HandoffPackage:
        return self._active.package

    def inside(self) -> AbstractContextManager[None]:
        """Make this the current agent for spans, decorated code and runs started in the block."""
        return self.run.inside(self)

    def read(
        self,
        messages: list[Any],
        *,
        instructions: str = "",
        as_chat: Callable[[Any], dict[str, Any]] | None = None,
        from_chat: Callable[[dict[str, Any]], Any] | None = None,
    ) -> list[Any]:
        """Call before each model call. Returns what the model is to read; never store that.

        It is ``messages`` itself if nothing has to change. Messages that aren't OpenAI-style
        dicts need ``as_chat``, which turns one into such a dict, and ``from_chat``, which builds
        one from a ``role`` and a string ``content``.
        """
        self.run.check()
        if self._received is None:
            self._received = len(messages)
        chat = messages if as_chat is None else [as_chat(message) for message in messages]
        seen: list[Any] = self._active.read(
            chat, instructions=instructions, received=self._received
        )
        if seen is chat:
            return messages
        if from_chat is None:
            return seen
        native = dict(zip(map(id, chat), messages, strict=True))
        return [native[id(item)] if id(item) in native else from_chat(item) for item in seen]

    def hand_off(
        self,
        receiver: str,
        *,
        reachable: Collection[str],
        reason: str = "",
        task: str = "",
        context: Mapping[str, Any] | None = None,
    ) -> None:
        """Check and count a transfer that the agent asks for, before the framework makes it.

        ``reachable`` names the receivers that exist. The receiver's start is not counted again.
        """
        self._active.hand_off(Handoff(receiver, reason, task, dict(context or {})), reachable)

    def call_tool(
        self,
        name: str,
        arguments: Any,
        *,
        schema: Schema = None,
        aliases: tuple[str, ...] = (),
        span: Span | None = None,
    ) -> ToolRun:
        """Gate a call. Raises ``ToolBlocked``, whose text is for the model, or a trip.

        ``arguments`` is a mapping or its JSON. ``schema`` is their JSON Schema, or a function
        that gives it; without one, a condition can be fooled by a value of the wrong type.
        ``aliases`` are other names by which a rule may mean it, where the framework renames tools.
        """
        gated = GatedCall(self._active.request, self._turn, name, self.trace_context, span, aliases)
        gated.clear(_reader(arguments, schema))
        return ToolRun(self, gated)

    async def acall_tool(
        self,
        name: str,
        arguments: Any,
        *,
        schema: Schema = None,
        aliases: tuple[str, ...] = (),
        span: Span | None = None,
    ) -> ToolRun:
        """Like `call_tool`, but waiting for an approval doesn't block the event loop."""
        gated = GatedCall(self._active.request, self._turn, name, self.trace_context, span, aliases)
        await gated.clear_async(_reader(arguments, schema))
        return ToolRun(self, gated)

    def cannot_gate(self, name: str) -> None:
        """Report a tool that runs where no hook sees it, such as at the model's provider.

        Raises ``ConfigurationError`` if a rule would have to stop it.
        """
        check_ungated(self._active.request.ledger, self._turn, name)

    def end(self, error: BaseException | None = None) -> None:
        """End the agent and its calls. Does nothing a second time."""
        for tool in self.tools[::-1]:
            tool.end(error)
        with suppress(ValueError):
            self.run.agents.remove(self)
        self._active.end(error)

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.end(error)
            raise


class ToolRun:
    """A call that the gate has let through. ``with`` runs a block inside it and then ends it."""

    def __init__(self, agent: AgentRun, gated: GatedCall) -> None:
        self.agent = agent
        self.trace_context = gated.handle.context if gated.handle else None
        self._gated = gated
        self.passed_control = False
        """Set it before `end` if the tool turns out to be a handoff, which is no progress."""
        self._block: AbstractContextManager[None]
        agent.tools.append(self)
        gated.request.cleared.append(gated)

    def inside(self) -> AbstractContextManager[None]:
        return self.agent.run.inside(self.agent, self)

    def end(self, error: BaseException | None = None) -> None:
        """Does nothing a second time."""
        request = self._gated.request
        with request.ledger.lock:
            if self not in self.agent.tools:
                return
            self.agent.tools.remove(self)
            if self._gated in request.cleared:
                request.cleared.remove(self._gated)
            # A tool that only wraps an agent is a delegation, and no progress.
            if request.ledger.max_repeats and not self.passed_control:
                self.agent._turn.repeats.tool_ran()
        self._gated.end(error)

    def __enter__(self) -> ToolRun:
        self._block = self.inside()
        self._block.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._block.__exit__(None, None, None)
        self.end(error)


def _reader(arguments: Any, schema: Schema) -> Callable[[], dict[str, Any]]:
    return lambda: from_schema(arguments, schema() if callable(schema) else schema)
