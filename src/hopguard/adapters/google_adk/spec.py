"""What the adapter accepts, and where it attaches. This module doesn't import the framework.

ADK's public hook is a plugin. It replaces none of these patches, since an earlier plugin can cut it
short and ``AgentTool(include_plugins=False)`` drops it.
"""

from hopguard.adapters import Adapter, Patch, made_by

_FLOWS = "google.adk.flows.llm_flows"
_SPANS = "google.adk.telemetry._instrumentation"

ADAPTER = Adapter(
    distribution="google-adk",
    tested=">=2.10,<2.18",
    companions={"google-genai": ">=2.19,<4"},
    home=__package__,
    accepts=made_by("google.adk"),
    attach=".apps:attach",
    patches=[
        Patch(
            "google.adk.runners:Runner.run",
            ".runs:run",
            reads=("session_id", "new_message"),
            entry=True,
            why="It runs on a thread of its own, but belongs to the request of its caller.",
        ),
        Patch(
            "google.adk.runners:Runner.run_async",
            ".runs:run_async",
            reads=("session_id", "new_message"),
            entry=True,
            why="A plugin can't wrap the stream, and a runner inside a tool may have no plugins.",
        ),
        Patch(
            "google.adk.runners:Runner.run_live",
            ".runs:run_live",
            entry=True,
            why="A live run is refused before it connects.",
        ),
        Patch(
            "google.adk.plugins.plugin_manager:PluginManager.run_before_run_callback",
            ".runs:before_run",
            reads=("invocation_context",),
            why="The request opens here. An earlier plugin's answer would skip a plugin of ours.",
        ),
        Patch(
            f"{_SPANS}:record_invocation",
            ".runs:workflow_span",
            why="Nothing public gives a run's end, with its error, while ADK's span is open.",
        ),
        Patch(
            f"{_SPANS}:record_agent_invocation",
            ".agents:agent_span",
            why="A plugin is not told when a sender ends, or an agent that ends the invocation.",
        ),
        Patch(
            "google.adk.agents:BaseAgent._run_with_lifecycle",
            ".agents:lifecycle",
            reads=("parent_context", "impl_fn"),
            why="No public hook wraps an agent's body apart from its callbacks.",
        ),
        Patch(
            "google.adk.workflow:BaseNode.run",
            ".agents:node",
            why="No public hook wraps a Workflow's functions and tools.",
        ),
        Patch(
            f"{_FLOWS}.base_llm_flow:BaseLlmFlow._handle_before_model_callback",
            ".models:before_model",
            reads=("invocation_context", "llm_request"),
            why="An agent's own callbacks run after a plugin's, and may change the request.",
        ),
        Patch(
            f"{_FLOWS}.base_llm_flow:BaseLlmFlow._handle_after_model_callback",
            ".models:after_model",
            reads=("llm_response",),
            why="A callback may replace a response, and with it the provider's usage.",
        ),
        *(
            Patch(
                f"{_FLOWS}.tools.{module}:_execute_single_prepared_call",
                ".tools:execute",
                reads=("invocation_context", "prepared_call", "tool_runner"),
                optional=module == "_live_caller",  # part of `_caller` before 2.12
                why="No public hook wraps a tool's body. An agent's own callbacks run after a "
                "plugin's, and may change the arguments.",
            )
            for module in ("_caller", "_live_caller")
        ),
    ],
    needs=[
        f"{_FLOWS}.context._fencing:OTHER_AGENT_CONTEXT_PREAMBLE",
        f"{_FLOWS}.prompt._instructions:_INSTRUCTION_PREAMBLE",
        "google.adk.agents.llm.task._finish_task_tool:FinishTaskTool",
        "google.adk.agents.llm.task._finish_task_tool:FINISH_TASK_ERROR_RESULT",
        "google.adk.agents.llm.task._finish_task_tool:FINISH_TASK_TOOL_NAME",
        "google.adk.runners:Runner._process_event_with_plugin_callbacks",
        "google.adk.tools.agent_tool:_TaskAgentTool",
        "google.adk.tools.base_tool:BaseTool._get_declaration",
        "google.adk.workflow._errors:NodeInterruptedError",
        "google.adk.workflow._tool_node:_ToolNode",
    ],
)
