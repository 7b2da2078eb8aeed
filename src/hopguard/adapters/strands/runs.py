"""Opens a run where an app is called, or adds to the run that the caller is in."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from strands import Agent
from strands.agent import AgentResult
from strands.interrupt import InterruptException
from strands.multiagent import MultiAgentBase, MultiAgentResult, Swarm
from strands.multiagent.graph import Graph

from hopguard import ConfigurationError, Guard
from hopguard.adapters import (
    PatchedCall,
    Run,
    arelay,
    declare_control_flow,
    mark,
    marks_of,
    require_same_guard,
    user_turns,
    warn_once,
)
from hopguard.adapters.formats import BEDROCK
from hopguard.adapters.strands.endings import conclude, last_events
from hopguard.adapters.strands.spec import ADAPTER
from hopguard.adapters.strands.visits import FRAMES, StrandsVisit, current_visit
from hopguard.adapters.strands.words import (
    awaits_its_session,
    load_session,
    pause_key,
    read_prompt,
    stored_messages,
    turns_in,
)

declare_control_flow(InterruptException)


def attach(app: Any, guard: Guard) -> Any:
    """Guard an agent, a Swarm or a Graph, or each in a list, in place."""
    apps = app if isinstance(app, (list, tuple)) else [app]
    for one in apps:
        if not isinstance(one, (Agent, Swarm, Graph)):
            raise ConfigurationError(
                f"For Strands, instrument an Agent, a Swarm or a built Graph, not {one!r}."
            )
    for one in apps:
        mark(one, guard)
    return app


def call_app(call: PatchedCall) -> Any:
    def body() -> Any:
        with FRAMES.at(visit):
            return call.proceed()

    return within(visit, body) if (visit := _visit_for(call)) else call.proceed()


def invoke_app(call: PatchedCall) -> Any:
    async def body() -> Any:
        with FRAMES.at(visit):
            return await call.proceed()

    return within(visit, body) if (visit := _visit_for(call)) else call.proceed()


def stream_app(call: PatchedCall) -> Any:
    if _guard_for(call.instance) and awaits_its_session(call.instance, _prompt(call)):
        return _after_loading(call)
    if visit := _visit_for(call):
        return within(visit, _events, visit, call)
    visit = current_visit(call.instance)
    return _events(visit, call) if visit and not visit.streams else call.proceed()


async def _after_loading(call: PatchedCall) -> AsyncIterator[Any]:
    await load_session(call.instance)
    visit = new_visit(call.instance, _prompt(call))
    async with aclosing(within(visit, _events, visit, call) if visit else call.proceed()) as events:
        async for event in events:
            yield event


def within(visit: StrandsVisit, body: Callable[..., Any], *args: Any) -> Any:
    return body(*args) if visit.parent else visit.run.call(body, *args)


def _visit_for(call: PatchedCall) -> StrandsVisit | None:
    """Start a visit, unless there is no guard or another of the app's methods handles that."""
    app = call.instance
    if (visit := current_visit(app)) and not visit.streams:
        return None
    return None if awaits_its_session(app, _prompt(call)) else new_visit(app, _prompt(call))


def _prompt(call: PatchedCall) -> Any:
    return call.get("prompt") if isinstance(call.instance, Agent) else call["task"]


def new_visit(app: Any, prompt: Any, *, has_words: bool = True) -> StrandsVisit | None:
    frame, outer = FRAMES.get(), current_visit()
    if (guard := _guard_for(app)) is None:
        return None
    in_a_hook = outer is not None and frame is outer and not outer.is_team
    if in_a_hook and not marks_of(app) and _has_no_tools(app):
        return None  # a summariser or a judge, which can only answer
    given, answers = read_prompt(prompt)
    if outer and outer.run.guard is not ADAPTER.default_guard:
        try:
            require_same_guard(f"This {type(app).__name__}", guard, outer.run.guard)
        except ConfigurationError as error:
            outer.error = error
            raise
    if outer and outer.run.guard is guard and outer.run.is_current():
        return StrandsVisit(app, outer.run, frame, given, "\n".join(user_turns(given)))
    stored = stored_messages(app) if has_words and (answers or isinstance(app, Agent)) else []
    *earlier, text = turns_in([*stored, *given])
    run = Run(guard, text, earlier=earlier, resume=pause_key(app, answers[0]) if answers else None)
    return StrandsVisit(app, run, None, [*stored, *given], text)


def _has_no_tools(app: Any) -> bool:
    return isinstance(app, Agent) and app.tool_names in ([], ["noop"])  # Strands' placeholder


def _guard_for(app: Any) -> Guard | None:
    outer = current_visit()
    return _own_guard(app) or (outer.run.guard if outer else ADAPTER.default_guard)


def _own_guard(app: Any) -> Guard | None:
    """A team that nobody has instrumented takes the guard of an agent in it."""
    nodes = app.nodes.values() if isinstance(app, (Swarm, Graph)) else ()
    inner = filter(None, (_own_guard(node.executor) for node in nodes))
    return marks[0].guard if (marks := marks_of(app)) else next(inner, None)


async def _events(visit: StrandsVisit, call: PatchedCall) -> AsyncIterator[Any]:
    visit.streams = True
    app, run, is_team = visit.app, visit.run, visit.is_team
    if visit.parent is None:
        typed = call.kwargs.get("structured_output_model")
        # Private: an agent doesn't otherwise tell that its output is typed.
        run.can_answer(is_team or not (typed or app._default_structured_output_model))
        run.notice(visit.prompt, BEDROCK)
        if run.pause_note:  # a team paused between two nodes, and the next follows this agent
            visit.agent = await run.astart_agent(run.pause_note)
    for name, node in app.nodes.items() if is_team else ():
        if not isinstance(node.executor, (Agent, MultiAgentBase)):
            warn_once(
                run.guard,
                f"the Strands node {name!r} runs elsewhere, so it is no hop. If it can be part of "
                "a loop, set the Graph's max_node_executions.",
            )
    try:
        async with aclosing(arelay(call.proceed(), step=lambda: FRAMES.at(visit))) as events:
            async for event in events:
                if isinstance(event.get("result"), (AgentResult, MultiAgentResult)):
                    conclude(visit, event["result"])
                yield event
    except Exception as error:
        if visit.parent and (visit.team or isinstance(error, ConfigurationError)):
            visit.parent.visit.error = error
        if not is_team or visit.parent or (text := run.last_answer(error)) is None:
            raise
        for event in last_events(app, text):
            yield event
