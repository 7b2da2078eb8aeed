"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, Patch, made_by

# The hooks that the installed version must have. A missing hook would silently never be called.
_HOOKS = (
    "after_model_request",
    "before_model_request",
    "get_wrapper_model",
    "get_wrapper_toolset",
    "wrap_model_request",
    "wrap_node_run",
    "wrap_output_process",
    "wrap_run",
    "wrap_run_event_stream",
    "wrap_tool_validate",
)
_RUN_ARGUMENTS = (
    "user_prompt",
    "capabilities",
    "conversation",
    "conversation_id",
    "deferred_tool_results",
    "deps",
    "infer_name",
    "message_history",
    "output_type",
)
# The wrapper for each method that calls `iter`. Which one depends on when the method names its
# agent.
_RUN_METHODS = {
    "run": ".runs:start",
    "run_stream": ".runs:start_stream",
    "run_sync": ".runs:name_and_start",
    "run_stream_sync": ".runs:name_and_start",
    "run_stream_events": ".runs:name_and_start",
}

ADAPTER = Adapter(
    distribution="pydantic-ai-slim",
    tested=">=2.62,<2.83",
    home=__package__,
    accepts=made_by("pydantic_ai"),
    attach=".runs:attach",
    needs=[
        *(f"pydantic_ai.capabilities:AbstractCapability.{hook}" for hook in _HOOKS),
        "pydantic_ai.agent:AbstractAgent._infer_name",
        "pydantic_ai._tool_execution:_OutputCallResult",
    ],
    patches=[
        Patch(
            "pydantic_ai:Agent.__init__",
            ".team:built",
            entry=True,
            why="No registry lists an app's agents, and a default guard needs their names.",
        ),
        Patch(
            "pydantic_ai:Agent.iter",
            ".runs:iterate",
            reads=_RUN_ARGUMENTS,
            entry=True,
            why="A delegate doesn't inherit its caller's capabilities, `override` drops an agent's "
            "own, and no public call adds one to an agent that is already built.",
        ),
        *(
            Patch(
                f"pydantic_ai.agent:AbstractAgent.{name}",
                wrapper,
                reads=_RUN_ARGUMENTS,
                entry=True,
                why="It ends in `iter`, but often in another task. A run belongs to the request "
                "in which it was called.",
            )
            for name, wrapper in _RUN_METHODS.items()
        ),
        Patch(
            "pydantic_ai.agent:AbstractAgent.realtime",
            ".runs:realtime",
            entry=True,
            why="A realtime session doesn't go through `iter`, and would only seem to be guarded.",
        ),
        Patch(
            "pydantic_ai.capabilities.combined:keep_mirroring",
            ".capability:after_each_hook",
            why="A history processor's result is stored at once, and no hook runs between it and "
            "the app's next one.",
        ),
        Patch(
            "pydantic_ai._output:execute_choice_action",
            ".tools:run_choice",
            reads=("action",),
            why="No hook is told which function a `Choice` stands for.",
        ),
        Patch(
            "pydantic_ai.tool_manager:ToolManager.validate_tool_call",
            ".refusals:unknown_tool",
            reads=("call",),
            why="No hook sees a call of a tool that doesn't exist, or can give it a result.",
        ),
        Patch(
            "pydantic_ai._tool_execution:_ToolCallProcessor._run_output_tool_call",
            ".refusals:output_tool",
            reads=("call",),
            why="A hook can refuse an output function only with `ModelRetry`, and by default the "
            "second of those fails the run.",
        ),
    ],
)
