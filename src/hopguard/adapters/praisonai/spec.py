"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from dataclasses import replace

from hopguard.adapters import Adapter, Patch, made_by

_AGENT = "praisonaiagents.agent.agent:Agent"
_HANDOFFS = "praisonaiagents.agent.handoff"
_LLM = "praisonaiagents.llm.llm:LLM"
_TEAM = "praisonaiagents.agents.agents:AgentTeam"
_FLOW = "praisonaiagents.workflows.workflows:AgentFlow"


def _entries(owner: str, *names: str, to: str, reads: tuple[str, ...], why: str) -> list[Patch]:
    return [Patch(f"{owner}.{name}", to, reads=reads, entry=True, why=why) for name in names]


PARALLEL_HANDOFFS = Patch(
    "parallel_handoffs",
    ".handoffs:in_parallel",
    reads=("source", "targets"),
    entry=True,
    why="It makes each handoff in a task of its own, which would pass for another user's work.",
)
"""Put on PraisonAI's own module, and on each that has already imported the function."""

_AT_THE_CALL = "It must join the request where it is called: `gather` runs it in another task."
_RUNS = [
    replace(PARALLEL_HANDOFFS, target=f"{_HANDOFFS}:parallel_handoffs"),
    *_entries(_AGENT, "arun", to=".runs:agent_method", reads=("prompt",), why=_AT_THE_CALL),
    *_entries(_AGENT, "aexecute", to=".runs:agent_task", reads=("task",), why=_AT_THE_CALL),
    *_entries(_FLOW, "arun", to=".runs:flow_method", reads=("input",), why=_AT_THE_CALL),
    *_entries(
        _AGENT,
        "handoff_to_async",
        to=".handoffs:from_agent",
        reads=("target_agent", "prompt"),
        why=_AT_THE_CALL,
    ),
    *_entries(
        _TEAM,
        *("run_all_tasks", "run_task", "execute_task"),
        *("arun_all_tasks", "arun_task", "aexecute_task"),
        to=".runs:team_tasks",
        reads=(),
        why="An app may call it in place of `start`, and no hook wraps it.",
    ),
    *_entries(
        _AGENT,
        *("chat", "achat", "_start_stream"),
        to=".runs:agent_method",
        reads=("prompt",),
        why="Every turn passes one of these. A public hook belongs to one agent and not to those "
        "that it reaches, and none fires for a stream.",
    ),
    *_entries(
        _AGENT,
        *("iter_stream", "run", "astart"),
        *("run_autonomous", "run_autonomous_async", "run_until", "run_until_async"),
        to=".runs:agent_method",
        reads=("prompt",),
        why="It may call the agent several times with prompts of its own, which are no requests.",
    ),
    Patch(
        f"{_AGENT}.start",
        ".runs:agent_start",
        reads=("prompt",),
        entry=True,
        why="It may call the agent several times, and on a terminal it does so in a bare thread.",
    ),
    *_entries(
        f"{_HANDOFFS}:Handoff",
        *("execute_programmatic", "execute_async"),
        to=".handoffs:in_code",
        reads=("source_agent", "prompt"),
        why="`handoff_to` passes no hook of the sender's.",
    ),
    *_entries(
        f"{_HANDOFFS}:TypedHandoff",
        *("execute_programmatic", "execute_async"),
        to=".handoffs:typed_in_code",
        reads=("source_agent", "payload"),
        why="It overrides the method of `Handoff`, and passes no hook either.",
    ),
    *_entries(
        _TEAM,
        *("start", "astart"),
        to=".runs:team_method",
        reads=("content",),
        why="No hook wraps a team's whole run.",
    ),
    *_entries(
        _FLOW,
        *("run", "astart"),
        to=".runs:flow_method",
        reads=("input",),
        why="No hook wraps a flow's whole run.",
    ),
    Patch(
        f"{_AGENT}.clone_for_channel",
        ".apps:clone",
        entry=True,
        why="It builds a new agent field by field, which would leave the mark behind.",
    ),
]

_BACKGROUND = [
    *_entries(
        _TEAM,
        *("spawn_sub_agent", "aspawn_sub_agent"),
        to=".background:spawn",
        reads=("agent", "task"),
        why="It starts the agent in a bare thread or a task, which may outlive the caller.",
    ),
    *_entries(
        "praisonaiagents.background.runner:BackgroundRunner",
        *("submit_agent", "submit_agent_sync"),
        to=".background:submit",
        reads=("agent", "prompt"),
        why="It starts the agent in a pool, where it would pass for another user's work.",
    ),
    Patch(
        "praisonaiagents.background.job_manager:BackgroundJobManager.start_job",
        ".background:start_job",
        reads=("func",),
        why="A sub-agent in the background may start after its sender has ended.",
    ),
    Patch(
        f"{_TEAM}.launch",
        ".background:launch",
        entry=True,
        why="Its server calls the agents directly, so the team's guard would not reach them.",
    ),
    Patch(
        "praisonaiagents.compaction.memory_flush:run_pre_compaction_flush_sync",
        ".background:memory_flush",
        reads=("parent_agent",),
        why="It builds and runs an agent in a bare thread, and no hook tells of that.",
    ),
]

_TOOLS = [
    Patch(
        f"{_AGENT}._execute_tool_impl",
        ".tools:execute",
        entry=True,
        why="The public tool hooks belong to one agent, and wrap all the retries of a call as one.",
    ),
    Patch(
        f"{_AGENT}._execute_tool_async_impl",
        ".tools:execute_async",
        reads=("tools_override",),
        entry=True,
        why="The public tool hooks belong to one agent, and wrap all the retries of a call as one.",
    ),
    Patch(
        f"{_AGENT}._check_tool_policy_and_guardrails",
        ".tools:guardrails",
        reads=("function_name", "arguments", "tools"),
        entry=True,
        why="Approvals and guardrails can rewrite a call's arguments after every public hook.",
    ),
    Patch(
        f"{_AGENT}._check_tool_approval_async",
        ".tools:approval_async",
        reads=("function_name",),
        why="It is the last check of an async call that runs in the tool's own context.",
    ),
    Patch(
        "praisonaiagents.tools.tool_proxy:LocalProcessBridge.run_code",
        ".tools:bridge",
        reads=("policy_hook",),
        why="It serves the calls from the model's code in a bare thread, which has no request.",
    ),
]

MCP_CALL = Patch(
    "call_tool",
    ".tools:mcp_call",
    why="Over SSE and WebSockets, PraisonAI passes on a server's error as if it were a result.",
)
"""Put on the class of an MCP tool's session, which only apps that have one import."""

_NO_ANSWER = "No hook gets each answer of a model, with its tool calls and its usage."
_MODELS = [
    *(
        Patch(f"{owner}.{name}", ".replies:sent_by_litellm", why=_NO_ANSWER)
        for owner in (_LLM, "praisonaiagents.model_harness.scripted:ScriptedModel")
        for name in ("_completion_with_retry", "_acompletion_with_retry")
    ),
    *(
        Patch(f"{_LLM}.{name}", f".replies:{wrapper}", why=_NO_ANSWER)
        for name, wrapper in (
            ("_call_responses_api", "sent_by_litellm"),
            ("_call_responses_api_async", "sent_by_litellm"),
            ("_stream_responses_api", "responses_stream"),
            ("_stream_responses_api_async", "responses_stream_async"),
        )
    ),
    *(
        Patch(
            f"{_LLM}.{name}",
            ".models:built_params",
            why="The model hook doesn't fire on the LiteLLM path.",
        )
        for name in ("_build_completion_params", "_build_responses_params")
    ),
    *(
        Patch(
            f"praisonaiagents.llm.openai_client:OpenAIClient.{name}",
            ".models:client_property",
            raw=True,
            why="The model hook fires once for a whole tool loop, and not for a stream.",
        )
        for name in ("sync_client", "async_client")
    ),
    *(
        Patch(
            f"praisonaiagents.llm.panel:PanelLLM._run_references_{style}",
            f".models:{wrapper}",
            why="Nothing else tells a panel's reference models from the agent's own.",
        )
        for style, wrapper in (("sync", "advisers"), ("async", "advisers_async"))
    ),
]

_AROUND = "No hook of ours could stand both before and after the app's own, on every agent."
_HOOKS = [
    Patch(
        f"{_AGENT}._validate_input_with_guardrail",
        ".hooks:input_guardrail",
        reads=("prompt",),
        why="No hook sees a prompt before the input guardrail has redacted it.",
    ),
    Patch(
        "praisonaiagents.hooks.runner:HookRunner.execute",
        ".hooks:event_hooks",
        reads=("event", "input_data"),
        why=_AROUND,
    ),
    Patch(
        "praisonaiagents.hooks.middleware:MiddlewareManager.execute_model_call",
        ".hooks:middleware",
        reads=("request", "model_fn"),
        why=_AROUND,
    ),
    Patch(
        f"{_HANDOFFS}:Handoff._prepare_context",
        ".hooks:handoff_filter",
        reads=("source_agent",),
        why="No hook sees what a handoff's input filter returns.",
    ),
    Patch(
        f"{_AGENT}._build_multimodal_prompt",
        ".hooks:multimodal_prompt",
        why="Attachments are in no history, and only here have their files been read.",
    ),
]

ADAPTER = Adapter(
    distribution="praisonaiagents",
    # Older versions have every name below, but hide an MCP server's defaults from a condition.
    tested=">=1.7.12,<1.8",
    home=__package__,
    accepts=made_by("praisonaiagents"),
    attach=".apps:attach",
    patches=[*_RUNS, *_BACKGROUND, *_TOOLS, *_MODELS, *_HOOKS],
    needs=[
        f"{_AGENT}._append_to_chat_history",
        f"{_AGENT}._auto_save_session",
        f"{_AGENT}._cast_arguments",
        f"{_AGENT}._get_model_middleware_manager",
        f"{_AGENT}._get_tool_display_name",
        f"{_AGENT}._iter_active_named_tools",
        f"{_AGENT}._persist_message",
        f"{_AGENT}._resolve_callable_signature_target",
        f"{_AGENT}._resolve_max_steps",
        f"{_AGENT}._self_repair_tool_name",
        f"{_FLOW}._collect_agents",
        f"{_HANDOFFS}:Handoff.to_tool_function",
        f"{_LLM}._needs_system_message_skip",
        "praisonaiagents.llm.openai_client:OpenAIClient._build_responses_content",
    ],
)
