"""What the adapter accepts, and where it attaches. This module doesn't import the framework.

Classes are patched, since CrewAI builds new crews, managers and executors as it goes.
"""

from hopguard.adapters import Adapter, Patch, made_by

_NO_ENCLOSING = "No hook can enclose a whole run, and replace the error that ends it."
_FLOW_KICKOFF = ("inputs", "input_files", "from_checkpoint", "restore_from_state_id")
_NO_USAGE = "A call returns no usage, its event comes late, and agents share a model's totals."

# Put on a model's class when an agent first uses it.
MODEL_METHODS = [
    *(
        Patch(
            name,
            f".models:{name}",
            why="PRE_MODEL_CALL gets the agent's stored history, which a summary may then replace. "
            "With a custom model it also misses planned steps and the forced final answer.",
        )
        for name in ("call", "acall")
    ),
    Patch("_track_token_usage_internal", ".models:track_usage", why=_NO_USAGE),  # Bedrock's own
]

# Put on the class of each of an agent's tools.
TOOL_FORMAT = Patch(
    "format_output_for_agent",
    ".results:format_output",
    why="POST_TOOL_CALL gets an error as text, just like a result.",
)

# Put on mcp's `ClientSession`, once that is loaded.
MCP_CALL = Patch(
    "call_tool",
    ".results:call_mcp_tool",
    reads=("name",),
    why="CrewAI drops `isError`: for a server given by its URL, and in older versions for all.",
)

# Put on the modules that use it, one of which has moved.
PARSE_ARGUMENTS = Patch(
    "parse_tool_call_args",
    ".slips:parse_arguments",
    reads=("func_args", "func_name"),
    why="No hook runs for a call whose arguments are no JSON.",
)

# Put on the class of an agent's tool cache, which may be the app's own.
CACHE_METHODS = [
    Patch(name, f".caches:{name}", why="No hook sees a key, which is only the call's arguments.")
    for name in ("read", "add")
]

ADAPTER = Adapter(
    distribution="crewai",
    tested=">=1.15.3,<1.16",
    home=__package__,
    accepts=made_by("crewai"),
    attach=".runs:attach",
    patches=[
        *(
            Patch(
                f"crewai:Crew.{name}",
                f".runs:{name}",
                reads=("inputs",) if name == "replay" else ("inputs", "from_checkpoint"),
                entry=True,
                why=_NO_ENCLOSING,
            )
            for name in ("kickoff", "kickoff_async", "akickoff", "replay")
        ),
        *(
            Patch(
                f"crewai:Agent.{name}",
                f".lone_agents:{name}",
                reads=("messages", "response_format"),
                entry=True,
                why=_NO_ENCLOSING,
            )
            for name in ("kickoff", "kickoff_async")
        ),
        Patch(
            "crewai.lite_agent:LiteAgent.kickoff",
            ".lone_agents:refuse_lite_agent",
            entry=True,
            optional=True,  # it is deprecated
            why="It has a loop of its own, in which no agent would be seen.",
        ),
        *(
            Patch(
                f"crewai.flow.runtime:Flow.{name}",
                f".flows:{name}",
                reads=_FLOW_KICKOFF if name.startswith("kickoff") else (),
                entry=True,
                why=_NO_ENCLOSING,
            )
            for name in ("kickoff", "kickoff_async", "resume", "resume_async")
        ),
        *(
            Patch(
                target,
                f".flows:{wrapper}",
                entry=True,
                why="A stream runs its Flow in a new thread or task, away from the open request.",
            )
            for target, wrapper in (
                ("crewai.flow.runtime:Flow.stream_events", "stream"),
                ("crewai.flow.runtime:Flow.astream", "astream"),
                ("crewai:Flow.stream_turn", "stream"),
            )
        ),
        Patch(
            "crewai.flow.runtime:Flow._execute_method",
            ".flows:execute_method",
            reads=("method_name",),
            why="Step hooks can't enclose a method, to tell its crews from a parallel one's.",
        ),
        *(
            Patch(
                f"{module}:process_guardrail",
                ".agents:judge",
                entry=True,
                why="A guardrail's events are handled in another thread, and it has no hook.",
            )
            for module in ("crewai.task", "crewai.agent.core")
        ),
        Patch(
            "crewai:Crew.kickoff_for_each",
            ".runs:kickoff_for_each",
            entry=True,
            why="Nothing else tells a batch from an app that kicks a crew off in a loop.",
        ),
        Patch(
            "crewai:Crew.copy",
            ".runs:copy",
            entry=True,
            why="It builds the copy field by field, which would leave the guard behind.",
        ),
        Patch(
            "crewai:Task.interpolate_inputs_and_add_conversation_history",
            ".descriptions:interpolate",
            reads=("inputs",),
            why="No hook sees a description after it is filled in and before text is appended.",
        ),
        *(
            Patch(
                # The class has moved between modules. This one imports it in every version.
                f"crewai.agent.core:AgentExecutor.{name}",
                f".agents:{name}",
                reads=("inputs",),
                entry=True,
                why="Step hooks fire for a crew's own tasks, and not for a delegate or "
                "Agent.kickoff.",
            )
            for name in ("invoke", "invoke_async")
        ),
        Patch(
            "crewai.utilities.agent_utils:_setup_before_llm_call_hooks",
            ".redaction:executor_hooks",
            reads=("executor_context",),
            why="No hook can go before the app's global ones, or run after one that blocks a call.",
        ),
        Patch(
            "crewai:BaseLLM._invoke_before_llm_call_hooks",
            ".redaction:provider_hooks",
            reads=("messages",),
            why="No hook can go before the app's global ones, to see what they change.",
        ),
        Patch("crewai:BaseLLM._track_token_usage_internal", ".models:track_usage", why=_NO_USAGE),
        Patch(
            "crewai.tools.tool_usage:ToolUsage.parse_tool_calling",
            ".slips:parse_action",
            why="No hook runs for an action whose tool doesn't exist, or whose input is malformed.",
        ),
        Patch(
            "crewai.agent.core:AgentExecutor._execute_single_native_tool_call",
            ".tools:unless_corrected",
            why="No hook can keep a refusal from becoming the answer, under `result_as_answer`.",
        ),
        Patch(
            "crewai.tools.mcp_tool_wrapper:MCPToolWrapper._run",
            ".results:run_remote_tool",
            why="It returns its errors as text, and emits no event for them.",
        ),
        Patch(
            "crewai:Agent._check_execution_error",
            ".agents:report_abort",
            reads=("e", "task"),
            optional=True,  # it enforces no rule
            why="No hook runs in the context of a task that has failed, where its event must end.",
        ),
    ],
    needs=[
        "crewai.tools.agent_tools.base_agent_tools:BaseAgentTool._get_coworker",
        "crewai.tools:BaseTool._validate_kwargs",
    ],
)


def patch_where_defined(kind: type, *patches: Patch) -> None:
    """Patch each method on the class from which ``kind`` gets it.

    A copy on the subclass would hide a wrapper that another library later puts on the base class.
    """
    for patch in patches:
        owner = next((base for base in kind.__mro__ if patch.target in vars(base)), kind)
        ADAPTER.patch_class(owner, patch)
