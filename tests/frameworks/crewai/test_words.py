"""What each model is sent: the layout, the app's redaction, and files."""

import json
import sys

import crewai
import pytest

import hopguard
from hopguard.adapters.crewai.rewrites import Rewrite
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import PAYMENT, delegating
from hopguard.testing.conformance.world import CARD, REQUEST, RULE, Delegate, Say, redacted
from tests.frameworks.crewai.driver import App, Model, driver, hooked, redact, task
from tests.pages import ROOT, run


def crew_of(world, guard, description="{request}", **options):
    app = App(world)
    agents = [app.agent(name, **options) for name in world.agents]
    crew = crewai.Crew(agents=agents, tasks=[task(description, agents[0])])
    return hopguard.instrument(crew, guard)


def test_an_agent_whose_system_prompt_is_off_gets_none():
    world = delegating()
    crew_of(world, make_guard(), use_system_prompt=False).kickoff({"request": REQUEST})
    assert [(s.said_by("system"), s.text.count(RULE)) for s in world.seen] == [("", 1)] * 3


def test_a_model_that_wraps_another_adds_nothing_twice_and_cache_marks_stay():
    world, sent = delegating(), []
    crew = crew_of(world, make_guard())
    inner = crew.agents[1].llm

    class Wrapper(Model):
        def call(self, messages, **options):
            sent.extend(messages)
            return inner.call(messages, **options)

    crew.agents[1].llm = Wrapper(model="wrapper", native=inner.native)
    crew.kickoff({"request": REQUEST})
    (seen,) = world.seen_by("w1")
    assert (seen.text.count(RULE), seen.text.count(REQUEST)) == (1, 1)
    assert [message["cache_breakpoint"] for message in sent] == [True, True]


def test_hooks_run_once_for_each_call_and_what_they_were_shown_is_not_stored():
    world, shown = delegating(), []
    with hooked(lambda context: shown.append(str(context.messages)), "boss", "w1"):
        crew = crew_of(world, make_guard())
        crew.kickoff({"request": PAYMENT})
    assert len(shown) == len(world.seen) == 3 and PAYMENT in shown[1]
    assert PAYMENT not in str(crew.agents[1].agent_executor.messages)


def test_nothing_is_stored_when_a_hook_blocks_the_call():
    with hooked(lambda _: False, "w1"):
        crew = crew_of(delegating(), make_guard(), max_retry_limit=0)
        crew.kickoff({"request": PAYMENT})
    assert PAYMENT not in str(crew.agents[1].agent_executor.messages)


def test_a_model_that_a_hook_calls_is_untouched():
    world, sent = delegating(), []

    def judge(context):
        context.llm.call(list(context.messages))
        sent.append(world.seen.pop().text)

    with hooked(judge, "w1"):
        crew_of(world, make_guard()).kickoff({"request": REQUEST})
    assert len(sent) == 1 and RULE not in sent[0]


@pytest.mark.parametrize("text", [PAYMENT, CARD, f"{CARD} is my card.\nUse {CARD}"])
@pytest.mark.parametrize("description", ["{request}", f"Check {CARD}. Answer this: {{request}}"])
def test_the_first_agents_redaction_holds_for_words_that_the_app_gave(text, description):
    world, guard = delegating(), make_guard()
    with hooked(redact, "boss"), guard.request(text):
        crew_of(world, guard, description).kickoff({"request": text})
    (seen,) = world.seen_by("w1")
    assert CARD not in seen.text and f"request:\n{redacted(text)}\n" in seen.text


def test_the_apps_redaction_and_the_guards_both_hold():
    world, guard = delegating(), make_guard(redact=lambda text: text.replace("today", "[DATE]"))
    with hooked(redact, "boss"):
        crew_of(world, guard).kickoff({"request": PAYMENT})
    assert "card a hidden number [DATE]." in world.seen_by("w1")[0].text


def test_a_summary_in_the_tasks_place_is_no_edit():
    def summarise(context):
        context.messages[1]["content"] = "A customer would like some money back."

    world = delegating()
    with hooked(summarise, "boss"):
        crew_of(world, make_guard()).kickoff({"request": PAYMENT})
    assert PAYMENT in world.seen_by("w1")[0].text


@pytest.mark.newest  # older releases run no hook for a planned step
def test_a_redaction_holds_in_a_planned_step():
    class Client(Model):
        """Runs the hooks as CrewAI's own clients do."""

        def call(self, messages, **options):
            messages = self._format_messages(messages)
            self._invoke_before_llm_call_hooks(messages, options.get("from_agent"))
            return super().call(messages, **options)

    world, step = delegating(), {"step_number": 1, "description": "Ask w1.", "depends_on": []}
    plan = Say(json.dumps({"plan": "Ask.", "steps": [step], "ready": True}))
    world.entry.script = [plan, Delegate("w1")]
    app, planning = App(world), crewai.PlanningConfig(reasoning_effort="low", max_attempts=1)
    boss = app.agent("boss", planning_config=planning)
    boss.llm = Client(model="client", respond=boss.llm.respond, native=boss.llm.native)
    crew = crewai.Crew(agents=[boss, app.agent("w1")], tasks=[task(agent=boss)])
    with hooked(redact, "boss"):
        hopguard.instrument(crew, make_guard()).kickoff({"request": PAYMENT})
    assert redacted(PAYMENT) in world.seen_by("w1")[0].text


def test_a_model_that_takes_no_files_gets_only_the_words(caplog):
    class Blind(Model):
        def supports_multimodal(self):
            return False

    world = delegating()
    app = driver.instrument(driver.team(world), make_guard(attachments=True))
    llm = app.crew.agents[1].llm
    app.crew.agents[1].llm = Blind(model="blind", respond=llm.respond, native=llm.native)
    driver.run_with_picture(app, REQUEST, "sync")
    (seen,) = world.seen_by("w1")
    assert REQUEST in seen.text and not seen.said_by("picture")
    assert "only the words" in caplog.text


def test_files_are_restored_in_a_request_that_the_app_opened():
    world, guard = delegating(), make_guard(attachments=True)
    with guard.request(REQUEST):
        driver.run_with_picture(driver.instrument(driver.team(world), guard), REQUEST, "sync")
    assert world.seen_by("w1")[0].said_by("picture") == "receipt"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("A: pay 123 now\nB", "A: pay 123 now\nC", None),
        ("A: pay 123 now\nB", "A: pay [N] now\nB", ("pay [N] now", True)),
        ("9\nA: pay 123 now\nB", "Hello\n[N]\nA: pay [N] now\nB", ("pay [N] now", False)),
        ("A\npay 123 now\nB", "A\nB", None),
    ],
)
def test_a_passage_is_followed_through_a_rewrite(old, new, expected):
    assert Rewrite(old, new).of("pay 123 now") == expected


HISTORY = json.dumps([{"role": "user", "content": PAYMENT}])
WRAPPED = f"""
from tests.frameworks.crewai.driver import driver
import crewai
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.words import delegating

original = crewai.Crew.kickoff
crewai.Crew.kickoff = lambda *args, **kwargs: original(*args, **kwargs)
inputs = {{"request": "Yes.", "crew_chat_messages": {HISTORY!r}}}
for args, kwargs in (((inputs,), {{}}), ((), {{"inputs": inputs}}), ((), {{}})):
    world = delegating()
    driver.instrument(driver.team(world), make_guard()).crew.kickoff(*args, **kwargs)
    (seen,) = world.seen_by("w1")
    print({RULE!r} in seen.text, {PAYMENT!r} in seen.text)
"""


def test_a_kickoff_that_the_app_wrapped_with_no_signature_is_guarded(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{WRAPPED}"
    printed = run([sys.executable, "-c", script], tmp_path)
    assert printed.split() == ["True", "True", "True", "True", "True", "False"]
