"""`hopguard report --policy`."""

import os
import random
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hopguard import Budget, Constraint, Guard, Violation
from hopguard._api.policy_file import tomllib
from hopguard.adapters import Run
from hopguard.adapters.formats import OPENAI_CHAT
from tests.replay.programs import a_chain, run_adapted
from tests.replay.recorder import command, recording
from tests.replay.shop import LOOP, REFUND, SECRET, serve
from tests.replay.test_replay import OLD
from tests.watching import TEXT, relay

POLLING = "triage", ("billing", "look", "look", *["poll"] * 5)


def prose(draft):
    return " ".join(draft.replace("\n# ", " ").split())


def test_it_drafts_from_healthy_requests_alone(recorder):
    for plan in (REFUND, REFUND, POLLING, LOOP, [("admin", "wipe", "crash")]):
        serve(recorder.guard(name="shop"), *plan)
    draft = recorder.draft()
    policy = tomllib.loads(draft)
    turned_on = tomllib.loads(draft.replace("# tokens =", "tokens ="))
    assert turned_on["budget"]["tokens"] in range(1800, 2000)
    assert policy == {
        "name": "shop",
        "max_hops": 3,
        "max_total_hops": 3,
        "max_repeats": 2,
        "max_tool_repeats": 4,
        "repeatable": ["poll"],
        "corrections": 2,
        "budget": {"tool_calls": 14, "model_calls": 18},
        "agents": {
            "triage": {"tools": [], "hands_to": ["billing"]},
            "billing": {"tools": ["look", "poll", "refund"], "hands_to": []},
        },
    }
    assert "max_hops = 3  # longest chain of hops: 1; plus half, and at least 2 more" in draft
    assert '"refund",  # in 2 requests' in draft
    assert "Trust: 1 of the 3 would have been stopped" in draft
    assert "It refuses a step in 1 of 2 requests that did not end well." in draft
    assert SECRET not in draft


def test_a_draft_from_short_chats_lets_a_long_one_through(recorder):
    def turn(guard, tokens):
        with guard.request(TEXT):
            for _ in range(2):
                relay(guard, "a")(then=lambda: guard.count_model_call(tokens=tokens))

    turn(recorder.guard(), 100)
    recorder.draft()
    guard, found = recorder.enforcing()
    turn(guard, 50_000)
    assert found == []


@pytest.mark.parametrize("limit", [{"max_tool_repeats": 4}, {"budget": Budget(tool_calls=4)}])
def test_a_loop_that_was_corrected_loosens_no_later_draft(recorder, limit):
    def serve_looks(times):
        guard = recorder.guard(mode="enforce", corrections=2, **limit)
        run = Run(guard, TEXT)

        def app():
            agent = run.start_agent("billing")
            for _ in range(times):
                agent.before_model([{"role": "user", "content": TEXT}], OPENAI_CHAT)
                with suppress(Violation):  # an adapter gives the correction to the model
                    agent.call_tool("look", {}).end()
            agent.end()

        run.call(app)

    serve_looks(1)
    before = tomllib.loads(recorder.draft())
    serve_looks(5)
    assert tomllib.loads(recorder.draft()) == before
    assert '"corrected"' in recorder.traces.read_text("utf-8")


def test_the_line_that_it_shows_withholds_the_users_words(recorder):
    def prompt_of_search(guard):
        search = guard.agent(name="search")(lambda task: task)
        with guard.request(TEXT):
            return relay(guard, "a")(TEXT, then=lambda: search("Find it."))

    prompt_of_search(recorder.guard())
    draft = recorder.draft()
    assert draft.count("would start to receive the user's own words") == 1
    assert TEXT in prompt_of_search(recorder.enforcing()[0])
    edited = draft.replace("# verbatim", "verbatim")
    assert prompt_of_search(recorder.enforcing(edited)[0]) == "Find it."


def test_an_agent_that_the_words_were_withheld_from_stays_so(recorder):
    guard = recorder.guard(mode="enforce")
    guard.declare("billing", verbatim="withhold")
    guard.declare("search", verbatim="withhold")
    serve(guard, *REFUND)
    serve(guard, "triage", ("search", "crash"))
    agents = tomllib.loads(recorder.draft())["agents"]
    assert (agents["billing"]["verbatim"], agents["search"]) == (
        "withhold",
        {"verbatim": "withhold"},
    )


def test_a_tool_that_broke_a_rule_is_not_allowed(recorder):
    serve(recorder.guard(constraints=[Constraint("C1", "refund")]), *REFUND)
    draft = recorder.draft()
    assert tomllib.loads(draft)["agents"]["billing"]["tools"] == ["look"]
    assert "refund is left out" in draft
    assert "among them C1." in prose(draft)
    assert "This draft itself refuses a step in 1 request" in draft


def test_a_list_that_a_decorator_sets_is_left_to_it(recorder):
    def run(guard):
        with guard.request(TEXT):
            return relay(guard, "a", tools=["look", "other"])(then=guard.tool(int, name="look"))

    run(recorder.guard())
    assert "# tools is not set: its decorator sets it." in recorder.draft()
    assert run(recorder.enforcing()[0]) == 0


def test_it_leaves_out_what_the_traces_do_not_show(recorder):
    serve(recorder.guard(spans="handoffs"), *POLLING)
    draft = recorder.draft()
    assert "max_tool_repeats is not set" in draft
    assert "Every agent after the first will get the user's words" in prose(draft)
    guard, found = recorder.enforcing()
    serve(guard, *POLLING)
    assert found == []


def test_it_drafts_from_the_traces_of_an_older_release(recorder):
    recorder.traces = OLD
    draft = recorder.draft()
    policy = tomllib.loads(draft)
    assert (policy["budget"], "max_repeats" in policy, bool(policy["agents"])) == ({}, False, True)
    assert recorder.replay(draft).status == 0


def test_with_no_healthy_request_it_drafts_nothing(recorder):
    serve(recorder.guard(), *LOOP)
    serve(recorder.guard(mode="enforce", max_hops=0), *REFUND)
    done = command("report", recorder.traces, "--policy")
    assert (done.status, done.out) == (2, "")
    assert "no request was healthy (1 failed, 1 stopped by the guard)" in done.err


def test_one_request_gives_no_figure_for_trust(recorder):
    serve(recorder.guard(), *REFUND)
    assert "Trust: unknown" in recorder.draft()


def test_with_several_guards_it_asks_which(recorder):
    serve(recorder.guard(name="shop"), *REFUND)
    serve(recorder.guard(name="help"), "triage")
    assert "Pick one with --guard" in command("report", recorder.traces, "--policy").err
    assert list(tomllib.loads(recorder.draft("--guard", "help"))["agents"]) == ["triage"]


def test_the_figure_for_trust_is_what_drafting_without_each_request_gives():
    figures = set()
    for seed in range(6):
        chance = random.Random(seed)
        apps, stopped = [a_chain(chance, depth=1) for _ in range(5)], 0
        for left_out in apps:
            with recording() as recorder:
                for app in apps:
                    if app is not left_out:
                        run_adapted(recorder.guard(), app)
                recorder.draft()
                guard, found = recorder.enforcing()
                run_adapted(guard, left_out)
                stopped += bool(found)
        with recording() as recorder:
            for app in apps:
                run_adapted(recorder.guard(), app)
            assert f"Trust: {stopped} of the 5 " in recorder.draft()
        figures.add(stopped)
    assert len(figures) > 1


PIECES = [*"ab*?[]!-.\"'\\#=\n\r\t \x00\x1b\x7f\x85\u2028\u202eé谢😀", '"""', "\nmode = 1", " > "]
names = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)


@settings(max_examples=120)
@given(st.lists(names, min_size=6, max_size=6, unique=True))
@example(["g", "*", "[*]", "?", "[?]", "x"])
@example(["g", "Analyst [EU]", "Analyst E", "t[ab]", "ta", "tb"])
def test_any_names_stay_text_and_match_only_themselves(names):
    name, first, second, one, other, unseen = names
    plan = (first, one), (second, other, other, other)
    with recording() as recorder:
        serve(recorder.guard(name=name), *plan)
        recorder.edit_spans(lambda span, _: span.update(traceId=f"{name}0"))
        draft = recorder.draft()
        assert all(line.isprintable() for line in draft.split("\n"))
        policy = tomllib.loads(draft)
        assert "mode" not in policy
        assert [table.keys() for table in policy["agents"].values()] == [{"tools", "hands_to"}] * 2

        guard, found = recorder.enforcing()
        serve(guard, *plan)
        assert found == []
        guard, found = recorder.enforcing()
        serve(guard, (first, other), (second, one))
        assert [violation.tool for violation in found] == [other, one]
        guard, found = recorder.enforcing()
        serve(guard, (first, "z" + unseen))
        assert len(found) == 1


def test_a_name_that_toml_cannot_hold_gets_no_rule(recorder):
    plan = ("\ud800", "look"), ("b", *["\udc00"] * 5)
    serve(recorder.guard(name="\ud800"), *plan)
    assert 'The agent "\\uD800" has no rules' in recorder.draft()
    guard, found = recorder.enforcing()
    serve(guard, *plan)
    assert found == []


def test_a_role_keeps_its_real_name(recorder):
    serve(recorder.guard(), "Analyst [EU]")
    assert '[agents."Analyst [EU]"]' in recorder.draft()


def test_the_draft_is_utf_8_in_any_locale(recorder):
    serve(recorder.guard(), "März 谢谢")
    arguments = [sys.executable, "-m", "hopguard", "report", recorder.traces, "--policy"]
    with recorder.policy.open("wb") as file:
        environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
        subprocess.run(arguments, stdout=file, env=environment, check=True)
    assert "März 谢谢" in Guard.from_file(recorder.policy)._config.policy.declared
