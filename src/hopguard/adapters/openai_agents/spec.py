"""What the adapter accepts, and where it attaches. This module doesn't import the SDK."""

from hopguard.adapters import Adapter, Patch, made_by

RUNNER_METHODS = {
    name: Patch(
        f"agents:Runner.{name}",
        f".runs:{name}",
        reads=("starting_agent", "input"),
        entry=True,
        why="Agent.as_tool calls the SDK's own Runner, and passes it none of the caller's hooks.",
    )
    for name in ("run", "run_sync", "run_streamed")
}

_OWN = "No hook can answer in a model's place."

ADAPTER = Adapter(
    distribution="openai-agents",
    tested=">=0.19,<0.29",
    home=__package__,
    accepts=made_by("agents"),
    attach=".runs:attach",
    patches=[
        *RUNNER_METHODS.values(),
        Patch(
            "agents.run_internal.turn_resolution:process_model_response",
            ".tools:sort_calls",
            reads=("run_config", "response", "handoffs"),
            why="A call of a tool that doesn't exist ends the run before `on_llm_end` sees it.",
        ),
        Patch(
            "agents.run_internal.tool_execution:_invoke_function_tool_with_metadata",
            ".tools:gate",
            reads=("function_tool", "context", "arguments"),
            why="No public hook wraps a tool's body. `on_tool_start` can only abort the run, and a "
            "tool guardrail must be put on each tool and is skipped on a resume.",
        ),
        Patch(
            "agents.tool:maybe_invoke_function_tool_failure_error_function",
            ".tools:on_failure",
            reads=("error",),
            why="Every hook sees a tool's exception as a result like any other.",
        ),
        *(
            Patch(
                f"agents.run_internal.tool_actions:{kind}Action.execute",
                ".built_in:execute",
                reads=("agent", "call", "hooks"),
                why="`on_tool_start` gets no arguments for this tool, and can only abort the run.",
            )
            for kind in ("Shell", "LocalShell", "ApplyPatch", "CustomTool")
        ),
        Patch(
            "agents.run_internal.tool_actions:ComputerAction.execute",
            ".built_in:use_computer",
            why="No hook says which call has ended, or that it has failed.",
        ),
        Patch(
            "agents.run_internal.tool_actions:format_shell_error",
            ".built_in:on_failure",
            why="Every hook sees such a tool's exception as a result like any other.",
        ),
        Patch(
            "agents.mcp.server:_MCPServerWithClientSession.call_tool",
            ".tools:on_mcp_result",
            why="The SDK drops the mark that says that an MCP tool has failed.",
        ),
        Patch(
            "agents.run_internal.turn_resolution:check_for_final_output_from_tools",
            ".tools:unless_refused",
            why="`tool_use_behavior` belongs to the app's agent, which other runs share.",
        ),
        Patch(
            "agents.run_internal.turn_resolution:execute_handoffs",
            ".handoffs:execute",
            reads=(
                *("hooks", "public_agent", "run_handoffs", "original_input", "new_response"),
                *("pre_step_items", "new_step_items"),
                *("tool_input_guardrail_results", "tool_output_guardrail_results"),
            ),
            why="`on_handoff` comes after the app's own callback, and can only abort the run.",
        ),
        Patch("agents.run_internal.run_loop:get_response_with_retry", ".answers:respond", why=_OWN),
        Patch(
            "agents.run_internal.run_loop:stream_response_with_retry", ".answers:stream", why=_OWN
        ),
        Patch(
            "agents:OutputGuardrail.run",
            ".answers:skip_guardrail",
            reads=("agent", "agent_output"),
            why="An agent's guardrails can't be turned off for one answer.",
        ),
    ],
)
