"""Where we attach. Each wrapper is process-wide, and does nothing outside a guarded run.

ADK's public hook, a plugin, would fail open. An agent's own callbacks run after it, and may change
a tool's arguments or the model's input; ``AgentTool(include_plugins=False)`` drops it; it can't
wrap a tool's body; and it is not told when a sender ends.
"""

from __future__ import annotations

from google.adk.agents import BaseAgent
from google.adk.flows.llm_flows.base_llm_flow import BaseLlmFlow
from google.adk.flows.llm_flows.tools import _caller, _live_caller
from google.adk.plugins.plugin_manager import PluginManager
from google.adk.runners import Runner
from google.adk.telemetry import _instrumentation
from google.adk.workflow import BaseNode

from hopguard.adapters import patch, require
from hopguard.adapters.google_adk import _agents, _models, _runs, _tools

_TOOL_CALL = ("invocation_context", "prepared_call", "agent", "tool_runner")
# What is wrapped, its wrapper, and the parameters that the wrapper relies on.
_HOOKS = (
    (Runner, "run", _runs.run, ("session_id", "new_message")),
    (Runner, "run_async", _runs.run_async, ("session_id", "new_message")),
    (Runner, "run_live", _runs.run_live, ()),
    (PluginManager, "run_before_run_callback", _runs.before_run, ("invocation_context",)),
    # ADK's two spans: only inside them can ours be written on the same ones.
    (_instrumentation, "record_invocation", _runs.workflow_span, ()),
    (_instrumentation, "record_agent_invocation", _agents.agent_span, ()),
    (BaseAgent, "_run_with_lifecycle", _agents.lifecycle, ("parent_context", "impl_fn")),
    (BaseNode, "run", _agents.node, ("ctx", "node_input")),
    (BaseLlmFlow, "_handle_before_model_callback", _models.before_model, ("llm_request",)),
    (_caller, "_execute_single_prepared_call", _tools.execute, _TOOL_CALL),
    (_live_caller, "_execute_single_prepared_call", _tools.execute, _TOOL_CALL),
)


def install() -> None:
    for owner, name, _, parameters in _HOOKS:
        require("google-adk", owner, name, parameters=parameters)
    patch("google-adk", [(owner, name, wrapper) for owner, name, wrapper, _ in _HOOKS])
