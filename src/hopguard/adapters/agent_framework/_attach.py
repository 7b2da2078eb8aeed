"""Microsoft Agent Framework: ``workflow = hopguard.instrument(workflow, guard)``.

Middleware would have to be put on each agent, and a workflow doesn't show them all: managers,
agents used as tools and those that an executor calls. So the framework's classes are wrapped,
and the wrappers do nothing outside a guarded run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agent_framework import (
    BaseChatClient,
    Executor,
    FunctionTool,
    RawAgent,
    Workflow,
    WorkflowAgent,
    WorkflowExecutor,
)

from hopguard import ConfigurationError, Guard
from hopguard.adapters import patch, require
from hopguard.adapters.agent_framework import _agents, _model, _tools, _workflows
from hopguard.adapters.agent_framework._frames import is_a

_CORE = "agent-framework-core"
# Each wrapper's docstring says why it needs a private method, if it does.
_HOOKS: list[tuple[type, str, Callable[..., Any]]] = [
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
    require(_CORE, BaseChatClient, "_inner_get_response")
    _require_fields(workflow)
    patch(_CORE, _HOOKS)
    _workflows.put_under(workflow, guard)
    return app


def _require_fields(workflow: Workflow) -> None:
    """The private fields that are read during a run exist only on instances."""
    require(_CORE, workflow, "_runner")
    require(_CORE, workflow._runner, "state", "context")
    for executor in workflow.executors.values():
        if is_a(executor, "MagenticOrchestrator"):
            fields = "_progress_ledger", "_participant_registry"
            require("agent-framework-orchestrations", executor, *fields)
        elif isinstance(executor, WorkflowExecutor):
            _require_fields(executor.workflow)
        elif isinstance(agent := getattr(executor, "agent", None), WorkflowAgent):
            _require_fields(agent.workflow)
