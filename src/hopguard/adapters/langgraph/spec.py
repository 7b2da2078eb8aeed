"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, Patch, made_by

_GRAPH = "langgraph.pregel:Pregel"
_MODEL = "langchain_core.language_models:BaseChatModel"
_TOOL = "langchain_core.tools:BaseTool"

ADAPTER = Adapter(
    distribution="langgraph",
    tested=">=1.2,<1.4",
    companions={"langchain-core": ">=1.4,<1.10", "langgraph-prebuilt": ">=1.1,<1.3"},
    home=__package__,
    accepts=made_by("langgraph", "langchain_core"),
    attach=".runs:attach",
    needs=[f"{_MODEL}._convert_input", f"{_TOOL}._filter_injected_args"],
    patches=[
        *(
            Patch(
                f"{_GRAPH}.{name}",
                f".runs:{name}",
                reads=("input", "config"),
                entry=True,
                why="Every way to run a graph comes here. A callback can't wrap the run.",
            )
            for name in ("stream", "astream")
        ),
        Patch(
            f"{_GRAPH}.copy",
            ".runs:copy",
            entry=True,
            why="A copy, such as `with_config` makes, is built field by field and has no mark.",
        ),
        *(
            Patch(
                f"langgraph.pregel._runner:{name}_with_retry",
                f".nodes:{name}_node",
                reads=("task",),
                why="A callback can't put a node's body inside an agent, and doesn't see where a "
                "conditional edge or a subgraph's Command really leads.",
            )
            for name in ("run", "arun")
        ),
        *(
            Patch(
                f"{_MODEL}.{name}",
                f".models:{wrapper}",
                reads=reads,
                why="A callback can't change what a model reads, and only `create_agent` takes "
                "middleware.",
            )
            for name, wrapper, reads in (
                ("generate", "generate", ("messages",)),
                ("agenerate", "agenerate", ("messages",)),
                ("stream", "stream", ("input",)),
                ("astream", "astream", ("input",)),
                ("stream_events", "stream_events", ("input", "config", "version")),
                ("astream_events", "stream_events", ("input", "config", "version")),
            )
        ),
        *(
            Patch(
                f"{_TOOL}.{name}",
                f".tools:{name}",
                reads=("tool_input", "tool_call_id"),
                why="`wrap_tool_call` must be given to each ToolNode as it is built, and misses a "
                "tool that a node calls itself.",
            )
            for name in ("run", "arun")
        ),
        *(
            Patch(
                f"langgraph.pregel._loop:{name}",
                ".caches:look_up",
                why="A cache given in the config would reach subgraphs that have none, and a "
                "`key_func` runs before it is known what the guard will add.",
            )
            for name in (
                "SyncPregelLoop.match_cached_writes",
                "AsyncPregelLoop.amatch_cached_writes",
            )
        ),
        Patch(
            "langgraph.pregel._loop:PregelLoop.tick",
            ".endings:tick",
            why="Only between two steps can a graph take one more step that it doesn't have. "
            "`update_state` needs a checkpointer, reaches no stream, and runs the app's edges.",
        ),
        Patch(
            "langgraph.pregel._runner:_panic_or_proceed",
            ".endings:end_step",
            why="It raises a parallel node's interrupt, which would end a stopped graph mid-step.",
        ),
        Patch(
            "langchain_core.tools.base:_format_output",
            ".tools:format_output",
            reads=("status",),
            why="Called with no call ID, a tool with `handle_tool_error` returns its error as "
            "plain text, and tells callbacks that it succeeded.",
        ),
        Patch(
            "langgraph.prebuilt:ToolNode._validate_tool_call",
            ".tools:validate",
            reads=("call",),
            why="Only here is a tool known not to exist. The model's call doesn't show it: a tool "
            "that wasn't offered may still run, and middleware may correct or answer the call.",
        ),
    ],
)
