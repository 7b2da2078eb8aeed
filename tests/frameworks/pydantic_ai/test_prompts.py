"""What a model is sent, and that the app's redaction holds."""

from dataclasses import replace

import pytest
from pydantic_ai import DeferredToolRequests, ModelMessagesTypeAdapter, Tool, capture_run_messages
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, Hooks, ProcessHistory
from pydantic_ai.direct import model_request
from pydantic_ai.messages import CachePoint, ModelRequest, UserPromptPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from hopguard import instrument
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import PAYMENT, assert_briefed
from hopguard.testing.conformance.world import CARD, REQUEST, RULE, Call, Say, redacted
from tests.frameworks.pydantic_ai.driver import PICTURE, approve, driver, redact, run_once
from tests.frameworks.pydantic_ai.helpers import agent, scripted

TASK = "Do your part."


def boss_of(world, worker, results=None, task=TASK, **options):
    async def ask() -> str:
        result = await worker.run(task)
        if results is not None:
            results.append(result)
        return str(result.output)

    return agent(world, "boss", tools=[ask], **options)


def dumped(messages):
    return ModelMessagesTypeAdapter.dump_json(messages).decode()


def newest_in_place(messages):
    last = messages[-1]
    last.parts = redact([last])[0].parts
    return messages


def whole_text(messages):
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, UserPromptPart) and CARD in part.content:
            part.content = "[REDACTED]"
    return messages


def for_one_request(ctx, request_context):
    return replace(request_context, messages=redact(request_context.messages))


async def around(ctx, *, request_context, handler):
    return await handler(for_one_request(ctx, request_context))


class Outermost(ProcessHistory):
    def get_ordering(self):
        return CapabilityOrdering(position="outermost")


REDACTORS = [
    pytest.param(lambda: ProcessHistory(redact), id="processor"),
    pytest.param(lambda: Outermost(redact), id="outermost"),
    pytest.param(lambda: ProcessHistory(newest_in_place), id="in place"),
    pytest.param(lambda: ProcessHistory(whole_text), id="whole text"),
    pytest.param(lambda: Hooks(before_model_request=for_one_request), id="before"),
    pytest.param(lambda: Hooks(model_request=around), id="around"),
    pytest.param(
        lambda: Hooks(prepare_model_request=for_one_request), id="prepare", marks=pytest.mark.newest
    ),
]


@pytest.mark.parametrize("guards", [1, 2])
@pytest.mark.parametrize("who", ["boss", "worker"])
@pytest.mark.parametrize("redactor", REDACTORS)
def test_redaction_holds_and_what_a_hook_was_shown_is_not_stored(redactor, who, guards):
    world, results = scripted(boss=[Call("ask")], worker=[Call("read_records")]), []
    hooks = {"boss": [], "worker": [], who: [redactor()]}
    tools = [world.tools["read_records"]]
    worker = agent(world, "worker", tools=tools, capabilities=hooks["worker"])
    boss = boss_of(world, worker, results, capabilities=hooks["boss"])
    for _ in range(guards):
        instrument(boss, make_guard())
    boss.run_sync(PAYMENT)
    assert_briefed(world, "worker", "The user's request:", TASK)
    assert all(CARD not in seen.text for seen in world.seen_by("worker"))
    assert [part.content for part in results[0].all_messages()[0].parts] == [TASK]
    assert results[0].new_messages() == results[0].all_messages()


@pytest.mark.parametrize("fails", [False, True])
def test_the_hook_after_a_processor_finds_none_of_it_in_the_history(fails):
    world, shown, stored = scripted(triage=[], billing=[]), [], []

    def process(messages):
        shown.append((len(messages), dumped(messages)))
        return redact(messages)

    def save(ctx, request_context):
        stored.append(dumped(ctx.messages))
        if fails:
            raise LookupError
        return request_context

    hooks = [ProcessHistory(process), Hooks(before_model_request=save)]
    guard, billing = make_guard(), agent(world, "billing", capabilities=hooks)
    triage, _ = instrument([agent(world, "triage"), billing], guard)
    with guard.request(PAYMENT):
        triage.run_sync(PAYMENT)
        with capture_run_messages() as messages:
            try:
                billing.run_sync(TASK)
            except LookupError:
                assert fails
    ((count, text),) = shown
    assert count == 1 and PAYMENT in text
    assert all(TASK in text and "Refund" not in text for text in (*stored, dumped(messages)))


def test_observing_shows_a_processor_and_a_model_nothing_new():
    world, shown = scripted(boss=[Call("ask")], worker=[]), []
    hooks = [ProcessHistory(lambda messages: shown.append(dumped(messages)) or messages)]
    boss = boss_of(world, agent(world, "worker", capabilities=hooks))
    instrument(boss, make_guard(mode="observe")).run_sync(REQUEST)
    assert REQUEST not in shown[0]
    assert world.seen_by("worker")[0].messages == [("system", ""), ("user", TASK)]


@pytest.mark.parametrize("who", ["boss", "worker"])
def test_a_pause_stores_only_redacted_words_and_another_process_gets_those(who):
    def build():
        script = [Say("Hello."), Say("Shall I?"), Call("ask")]
        world, results = scripted(boss=script, worker=[Call("refund", {"amount": 5})]), []
        hooks = {"boss": [], "worker": [], who: [Hooks(before_model_request=for_one_request)]}
        worker = agent(
            world,
            "worker",
            tools=[Tool(world.tools["refund"], requires_approval=True)],
            output_type=[str, DeferredToolRequests],
            capabilities=hooks["worker"],
        )
        boss = boss_of(world, worker, results, capabilities=hooks["boss"])
        instrument([boss, worker], make_guard())
        return world, boss, worker, results

    _, boss, _, results = build()
    history = None
    for text in (f"My card is {CARD}.", PAYMENT, "Yes, do it."):
        history = boss.run_sync(text, message_history=history).all_messages()
    stored = dumped(results[0].all_messages())
    assert CARD not in stored
    world, _, worker, _ = build()
    world.agents["worker"].script = []
    worker.run_sync(**approve(results[0].output, ModelMessagesTypeAdapter.validate_json(stored)))
    assert_briefed(world, "worker", redacted(PAYMENT), "Yes, do it.")


class Recording(WrapperModel):
    def __init__(self, wrapped):
        super().__init__(wrapped)
        self.calls = []

    async def request(self, messages, settings, parameters):
        self.calls.append((messages, parameters.instruction_parts))
        return await super().request(messages, settings, parameters)


def test_a_task_keeps_its_picture_and_its_cache_mark_and_instructions_their_order():
    world = scripted(boss=[Call("ask")], worker=[])
    worker = agent(world, "worker", instructions=["Be brief.", lambda: "It is Monday."])
    worker.model = model = Recording(FallbackModel(worker.model))
    task = [TASK, PICTURE, CachePoint()]
    instrument(boss_of(world, worker, task=task), make_guard()).run_sync(REQUEST)
    (((request,), instructions),) = model.calls
    (part,) = request.parts
    assert REQUEST in part.content[0] and part.content[1:] == task and len(task) == 3
    assert [part.dynamic for part in instructions] == [False, True, True]
    assert RULE in instructions[-1].content
    assert_briefed(world, "worker", REQUEST)


@pytest.mark.parametrize("style", driver.styles)
def test_each_of_two_guards_has_its_constraints_once(style):
    world = scripted(boss=[])
    boss = instrument(agent(world, "boss"), make_guard())
    instrument(boss, make_guard(constraints=[{"id": "C2", "description": "No jokes."}]))
    run_once(boss, REQUEST, style)
    system = world.seen[0].said_by("system")
    assert (system.count(RULE), system.count("No jokes.")) == (1, 1)


def test_a_hook_that_calls_the_requests_model_is_left_alone():
    class Judge(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            await model_request(request_context.model, [ModelRequest.user_text_prompt("Fine?")])
            return response

    world = scripted(boss=[Call("ask")], worker=[])
    boss = boss_of(world, agent(world, "worker", capabilities=[Judge()]))
    instrument(boss, make_guard()).run_sync(REQUEST)
    own, judged = world.seen_by("worker")
    assert RULE in own.text and judged.messages == [("system", ""), ("user", "Fine?")]


def test_a_filter_that_copies_each_message_keeps_calls_and_results():
    world, guard = scripted(triage=[Call("read_records")], billing=[]), make_guard()
    guard.declare("billing", history=lambda messages: [dict(m) for m in messages])
    triage = agent(world, "triage", tools=[world.tools["read_records"]])
    _, billing = instrument([triage, agent(world, "billing")], guard)
    with guard.request(REQUEST):
        billing.run_sync("Go.", message_history=triage.run_sync(REQUEST).all_messages())
    assert world.seen[-1].messages[:-2] == world.seen[-2].messages


def test_a_cache_in_the_agents_model_hits_only_for_the_same_words():
    class Cached(WrapperModel):
        async def request(self, messages, settings, parameters):
            said = [part.content for message in messages for part in message.parts]
            key = repr([said, parameters.instruction_parts])
            if key not in answers:
                answers[key] = await super().request(messages, settings, parameters)
            return replace(answers[key])

    answers, world = {}, scripted(boss=[Call("ask"), Say("ok")] * 3, worker=[])
    worker = agent(world, "worker")
    worker.model = Cached(worker.model)
    boss = instrument(boss_of(world, worker), make_guard())
    for text in (REQUEST, PAYMENT, REQUEST):
        boss.run_sync(text)
    assert [PAYMENT in seen.text for seen in world.seen_by("worker")] == [False, True]
