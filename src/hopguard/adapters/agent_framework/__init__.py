"""Microsoft Agent Framework: ``workflow = hopguard.instrument(workflow, guard)``.

Middleware would have to be put on each agent, and a workflow doesn't show them all: managers,
agents used as tools and those that an executor calls. So the framework's classes are wrapped,
and the wrappers do nothing outside a guarded run.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from agent_framework import (
    BaseChatClient,
    Executor,
    FunctionTool,
    RawAgent,
    Workflow,
    WorkflowAgent,
)

from hopguard import ConfigurationError, Guard
from hopguard.adapters.agent_framework import _agents, _model, _tools, _workflows

# Each wrapper's docstring says why it needs a private method, if it does.
_WRAPPERS: list[tuple[type, str, Callable[..., Any]]] = [
    (Workflow, "_run_core", _workflows.run_core),
    (Workflow, "cancel_pending_requests", _workflows.cancel_pending_requests),
    (Workflow, "_run_workflow_with_tracing", _workflows.run_with_tracing),
    (Executor, "execute", _workflows.execute),
    (RawAgent, "run", _agents.run),
    (BaseChatClient, "get_response", _model.get_response),
    (FunctionTool, "invoke", _tools.invoke),
    (FunctionTool, "_invoke_function", _tools.invoke_function),
]


def instrument(app: Any, guard: Guard) -> Any:
    """Guard a built workflow, or the one behind ``workflow.as_agent()``, in place."""
    workflow = app.workflow if isinstance(app, WorkflowAgent) else app
    if not isinstance(workflow, Workflow):
        raise ConfigurationError(
            f"For Agent Framework, instrument a built Workflow, not a {type(app).__name__}: "
            "workflow = hopguard.instrument(builder.build(), guard). For one agent, that is "
            "WorkflowBuilder(start_executor=agent).build()."
        )
    _wrap_framework()
    _workflows.put_under(workflow, guard)
    return app


@functools.cache
def _wrap_framework() -> None:
    needed = [(owner, name) for owner, name, _ in _WRAPPERS]
    for owner, name in [*needed, (BaseChatClient, "_inner_get_response")]:
        if not hasattr(owner, name):
            raise ConfigurationError(
                f"This version of agent-framework-core has no {owner.__name__}.{name}, which "
                "hopguard needs. docs/frameworks.md lists the supported versions."
            )
    for owner, name, wrapper in _WRAPPERS:
        setattr(owner, name, _around(getattr(owner, name), wrapper))


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, self, *args, **kwargs)

    async def coroutine(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, self, *args, **kwargs)

    return functools.wraps(original)(coroutine if inspect.iscoroutinefunction(original) else method)
