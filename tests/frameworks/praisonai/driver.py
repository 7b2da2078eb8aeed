import asyncio
import atexit
import contextlib
import copy
import functools
import os
import tempfile
import weakref

from tests.frameworks.praisonai import provider

home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
atexit.register(home.cleanup)
os.environ.update(
    PRAISONAI_TELEMETRY_DISABLED="true",
    PRAISONAI_HOME=home.name,
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_API_KEY="none",
    OPENAI_API_BASE=provider.server.url,
    OPENAI_BASE_URL=provider.server.url,
    # PraisonAI makes a new HTTP client for each call, which would load every root certificate.
    SSL_CERT_DIR=home.name,
)
os.environ.pop("SSL_CERT_FILE", None)

from praisonaiagents import Agent, AgentFlow, ExecutionConfig, handoff  # noqa: E402
from praisonaiagents.agent.handoff import HandoffConfig, HandoffToolPolicy  # noqa: E402
from praisonaiagents.approval import ApprovalDecision  # noqa: E402
from praisonaiagents.hooks import wrap_model_call, wrap_tool_call  # noqa: E402
from praisonaiagents.tools.hosted import WebSearchTool  # noqa: E402

from hopguard.adapters.praisonai import ADAPTER  # noqa: E402
from hopguard.testing.conformance import Driver  # noqa: E402
from hopguard.testing.conformance.world import Call, Delegate, Pass, Say, redacted  # noqa: E402

PICTURE = "data:image/png;base64,QUJD"
WORLDS = weakref.WeakKeyDictionary()  # the world that each agent was built from
SHARED_HISTORY = {
    "test_fifty_concurrent_requests_share_nothing": (
        "An Agent keeps one chat history for all its callers, so PraisonAI itself shows each "
        "user's text to the next. Each user needs agents of their own."
    )
}
NO_PAUSES = dict.fromkeys(
    (
        "test_an_app_that_is_rebuilt_during_a_pause_keeps_the_requests_constraints",
        "test_a_pause_that_was_renewed_outlasts_an_older_one",
        "test_a_pause_is_traced_as_one_and_as_no_error",
        "test_a_tool_that_pauses_its_own_run_is_no_error",
        "test_another_guard_with_the_same_store_carries_the_request_on",
        "test_another_guard_with_no_store_warns_once",
    ),
    "PraisonAI waits for an approval inside the run, so it returns no pause to resume.",
)
ONE_ROUND = "PraisonAI gives a streaming entry agent one round of tool calls."
LOST_ROUND = "PraisonAI drops the tool calls in every second answer of an async entry agent."
EXTRA_CALL = "PraisonAI calls an async entry agent's model once more after its tools."
SENT_TWICE = "PraisonAI itself sends each prompt twice on this path."


def needing_more_rounds(style):
    """The cases in which the entry agent's model asks for tools several times in a row."""
    return [
        f"test_the_gate_holds_in_the_entry_agent[{style}]",
        f"test_a_supervisor_of_four_is_untouched[{style}]",
        f"test_a_loop_of_delegations_stops[{style}]",
        f"test_a_wrong_name_is_corrected[{style}]",
        f"test_a_refused_route_is_corrected_and_its_receiver_never_runs[{style}]",
        f"test_a_model_that_ignores_its_corrections_is_stopped[{style}]",
        f"test_refusals_in_one_turn_spend_one_correction[{style}]",
        f"test_corrections_are_counted_across_a_pause[{style}]",
        f"test_a_call_is_not_repeated_for_ever_if_it[{style}]",
        f"test_five_workers_may_read_the_same_config[{style}]",
        f"test_a_budget_stops_the_next_call[{style}-tool_calls]",
        f"test_a_budget_stops_the_next_call[{style}-model_calls]",
        f"test_a_time_budget_stops_the_next_call[{style}]",
        f"test_a_refund_waits_for_a_verification[{style}-succeeded]",
        f"test_no_mail_goes_once_a_fetch_has_started[{style}]",
        f"test_what_ran_and_what_was_spent_cross_a_pause[{style}]",
    ]


def script(world, name):
    def respond(messages):
        text, calls = "", []
        for action in world.respond(name, messages):
            if isinstance(action, Say):
                text = action.text
            elif isinstance(action, Call):
                calls.append((action.tool, action.args))
            elif isinstance(action, Pass):
                calls.append((f"transfer_to_{action.receiver}", {}))
            elif isinstance(action, Delegate):
                calls.append((f"invoke_{action.receiver}", {"task": action.task}))
        return text, calls

    return respond


def reporting_errors(tool):
    """In a plain run, PraisonAI lets a tool's exception end the run. It passes on an "error"."""

    @functools.wraps(tool)
    def report(**arguments):
        try:
            return tool(**arguments)
        except ValueError as error:
            return {"error": str(error)}

    return report


def has_batch(world):
    turns = () if callable(world.entry.script) else world.entry.script
    return any(isinstance(turn, list) and len(turn) > 10 for turn in turns)


def forget(data):
    data.messages = [{"role": "user", "content": "Carry on."}]
    return data


def own_hooks(world):
    @wrap_model_call
    def model(request, call_next):
        world.hooked.append("model")
        return call_next(request)

    @wrap_tool_call
    def tool(request, call_next):
        world.hooked.append("tool")
        return call_next(request)

    return [model, tool]


class Redactor:
    """An input guardrail: the one hook on a model's input that runs on every path."""

    def validate_input(self, content, **_):
        return True, redacted(content)

    def validate_output(self, content, **_):
        return True, content


class Human:
    """PraisonAI waits for an approval inside the run."""

    def __init__(self, world, tools):
        self.world, self.tools = world, tools

    def request_approval_sync(self, request):
        if request.tool_name in self.tools:
            self.world.hooked.append("paused")
        return ApprovalDecision(approved=True)

    async def request_approval(self, request):
        return self.request_approval_sync(request)


def connect(sender, *handoffs):
    """The constructor takes only agents that exist already, so it can't make a cycle."""
    sender.handoffs = list(handoffs)
    sender._process_handoffs()


class PraisonAIDriver(Driver):
    """Through the OpenAI client, which PraisonAI uses for a bare model name."""

    adapter = ADAPTER
    hosted_tool = "web_search"  # which the model is offered as "web_search_preview"
    styles = ("sync", "async", "stream")
    passes_by = "delegation"
    stores_tool_calls = False  # but for a stream on the OpenAI client, which test_endings.py has
    gaps = {  # noqa: RUF012
        **SHARED_HISTORY,
        **NO_PAUSES,
        **dict.fromkeys(needing_more_rounds("stream"), ONE_ROUND),
    }

    def model(self, respond):
        return provider.model(respond)

    def build(self, world, each=None, **options):
        """``each`` has further options for single agents, by name."""
        tools = {**world.tools, "verify_identity": reporting_errors(world.tools["verify_identity"])}
        built = {
            name: Agent(
                name=name,
                instructions=f"You are {name}.",
                model=self.model(script(world, name)),
                tools=[tools[tool] for tool in spec.tools],
                **({"guardrails": Redactor()} if spec.redacts else {}),
                **(each or {}).get(name, {}),
                **options,
            )
            for name, spec in world.agents.items()
        }
        for name, spec in world.agents.items():
            built[name].tools += [built[worker].as_tool() for worker in spec.delegates_to]
            if spec.hosted:
                built[name].tools.append(WebSearchTool())
            transfers = [
                handoff(
                    built[receiver],
                    input_filter=forget if world.agents[receiver].forgetful else None,
                    config=HandoffConfig(tool_policy=HandoffToolPolicy(mode="passthrough")),
                )
                for receiver in spec.passes_to
            ]
            connect(built[name], *transfers)
            WORLDS[built[name]] = world
        return list(built.values())

    def team(self, world, *, hooks=False, stored=False, confirm=()):
        # An agent always keeps its conversation, so `stored` needs nothing.
        options = {"hooks": own_hooks(world)} if hooks else {}
        if confirm:
            options["approval"] = {"backend": Human(world, confirm), "all_tools": True}
        if not has_batch(world):
            return self.build(world, **options)[0]
        # PraisonAI itself ends a turn after 10 calls, or after 8 equal results.
        app = self.build(world, execution=ExecutionConfig(max_tool_calls_per_turn=60), **options)[0]
        app._ensure_loop_guard().config.enabled = False
        return app

    def limited(self, world):
        return self.build(world, execution=ExecutionConfig(max_steps=2))[0]

    def rebuild(self, app):
        return self.team(WORLDS[app])

    def leave(self, app, text, style, when):
        if style == "async":
            self.cancel(app.astart(text), when)
            return
        with contextlib.closing(app.start(text, stream=True)) as chunks:
            next(chunk for chunk in chunks if when())

    def pipeline(self, world):
        return AgentFlow(steps=self.build(world))

    def run(self, app, text, style, conversation=None, **options):
        if style == "async":
            answer = asyncio.run(app.astart(text, **options))
        elif isinstance(app, AgentFlow):
            answer = app.run(text, stream=style == "stream")
        elif style == "stream":
            answer, shown = "", WORLDS[app].shown if app in WORLDS else []
            for chunk in app.start(text, stream=True, **options):
                shown.append(chunk)
                answer += chunk
        else:
            answer = app.start(text, **options)
        return answer["output"] if isinstance(app, AgentFlow) else answer

    def stored_calls(self, app, conversation):
        calls = [call["id"] for said in app.chat_history for call in said.get("tool_calls", ())]
        return calls, [said["tool_call_id"] for said in app.chat_history if said["role"] == "tool"]

    def run_with_picture(self, app, text, style):
        if style == "async":  # where PraisonAI sends no model the `attachments`
            picture = {"type": "image_url", "image_url": {"url": PICTURE}}
            return self.run(app, [{"type": "text", "text": text}, picture], style)
        return self.run(app, text, style, attachments=[PICTURE])

    def run_copies(self, app, text, style):
        billing = app.handoffs[0].agent
        copies = [app.clone_for_channel(), copy.copy(app), copy.deepcopy(app)]
        for clone in copies:
            # The copies share the receiver, and two of them hand off from the original's history.
            app.chat_history, billing.chat_history = [{"role": "user", "content": text}], []
            self.run(clone, text, style)
        return len(copies)


class LiteLLMDriver(PraisonAIDriver):
    """Through LiteLLM, which it uses for a model named with its provider."""

    gaps = {  # noqa: RUF012
        **SHARED_HISTORY,
        **NO_PAUSES,
        **dict.fromkeys(needing_more_rounds("async"), LOST_ROUND),
        "test_a_loop_that_varies_and_calls_tools_stops_at_the_limits[async]": LOST_ROUND,
        "test_a_workers_prompt_does_not_grow_with_the_chat[async]": LOST_ROUND,
        "test_the_receiver_gets_them_at_each_model_call": SENT_TWICE,
        "test_a_picture_is_restored_only_where_it_is_wanted[async-False]": EXTRA_CALL,
        "test_a_picture_is_restored_only_where_it_is_wanted[async-True]": EXTRA_CALL,
        **{
            f"test_the_apps_redaction_holds_in_a_handoff[{style}-billing]": SENT_TWICE
            for style in PraisonAIDriver.styles
        },
        "test_a_pause_for_approval_is_no_hop": SENT_TWICE,
        "test_the_apps_own_hooks_still_run": "PraisonAI runs no model hook on this path.",
    }

    def model(self, respond):
        return f"openai/{provider.model(respond)}"


driver = PraisonAIDriver()
