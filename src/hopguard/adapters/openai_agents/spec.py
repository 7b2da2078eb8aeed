"""What the adapter accepts, and where it attaches. This module doesn't import the SDK."""

from hopguard.adapters import Adapter, Patch, made_by

RUNNER_METHODS = {
    name: Patch(
        f"agents:Runner.{name}",
        f".runs:{name}",
        reads=("input",),
        entry=True,
        why="Agent.as_tool calls the SDK's own Runner, and passes it none of the caller's hooks.",
    )
    for name in ("run", "run_sync", "run_streamed")
}

ADAPTER = Adapter(
    distribution="openai-agents",
    tested=">=0.19,<0.29",
    home=__package__,
    accepts=made_by("agents"),
    attach=".runs:attach",
    patches=[
        *RUNNER_METHODS.values(),
        Patch(
            "agents.run_internal.tool_execution:_invoke_function_tool_with_metadata",
            ".tools:gate",
            reads=("function_tool", "context", "arguments"),
            why="No public hook wraps a tool's body. `on_tool_start` can only abort the run, and a "
            "tool guardrail must be put on each tool and is skipped on a resume.",
        ),
    ],
)
