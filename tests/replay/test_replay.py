"""`hopguard replay`: what it lists, what it can't judge, and its exit status."""

import asyncio
import os
import pty
import re
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from hopguard import Budget, Constraint, Handoff
from tests.replay.recorder import command
from tests.replay.shop import LOOP, REFUND, SECRET, serve
from tests.watching import TEXT, relays

OLD = Path(__file__).parents[1] / "cli/jaeger.json"
NO_REFUNDS = 'max_hops = 9\n[[constraints]]\nid = "C1"\nforbids = "refund"\n'
needs_cel = pytest.mark.skipif(not find_spec("cel_expr_python"), reason="the core has no CEL")


def test_stopping_only_unhealthy_requests_passes(recorder):
    serve(recorder.guard(), *REFUND)
    loop = serve(recorder.guard(), *LOOP)
    done = recorder.run_replay("max_hops = 3")
    assert done.status == 0
    assert "hop_limit\n  stopped at billing -> triage: 1 request, 0 healthy" in done.out
    assert f"not healthy {loop.trace_id}" in done.out
    assert "refuse a step in 0 of 1 healthy request." in done.out


def test_refusing_a_healthy_request_fails_and_names_its_trace(recorder):
    ids = [serve(recorder.guard(), *REFUND).trace_id for _ in range(5)]
    replayed = recorder.replay(NO_REFUNDS)
    (row,) = replayed.refusals
    assert (replayed.status, row["healthy"], row["constraints"]) == (1, ids[::-1], ["C1"])
    assert "and 2 more, which --json lists" in recorder.run_replay(NO_REFUNDS).out


def test_a_policy_that_only_observes_is_replayed_as_if_enforced(recorder):
    serve(recorder.guard(), *REFUND)
    assert recorder.replay('mode = "observe"\n' + NO_REFUNDS).status == 1


def test_a_constraint_that_only_observes_is_listed_and_passes(recorder):
    serve(recorder.guard(), *REFUND)
    replayed = recorder.replay(NO_REFUNDS + 'mode = "observe"')
    assert replayed.status == 0
    assert replayed.decisions == {("tool_blocked", "observed", "billing", "refund")}


def test_a_call_that_was_blocked_in_the_recording_too_passes(recorder):
    serve(recorder.guard(mode="enforce", constraints=[Constraint("C1", "refund")]), *REFUND)
    done = recorder.run_replay(NO_REFUNDS)
    assert (done.status, "blocked, as in the recording" in done.out) == (0, True)


def test_a_recording_that_a_tighter_policy_cut_short_is_no_pass(recorder):
    serve(recorder.guard(mode="enforce", max_hops=0), *REFUND)
    assert recorder.replay("max_hops = 5").gaps == {"every rule"}
    assert recorder.replay("max_hops = 0").gaps == set()


def test_it_names_the_rules_that_matched_nothing(recorder):
    serve(recorder.guard(), *REFUND)
    policy = """max_hops = 3
        repeatable = ["poll", "look"]
        constraints = [{id = "C1", forbids = "refnud"}, {id = "C2", description = "Be kind."}]
        agents.biling.tools = ["l*", "x*"]
        agents."tri*".hands_to = ["billing", "sales"]
    """
    assert [tuple(one.values()) for one in recorder.replay(policy).unmatched] == [
        ("constraint C1", "tool", "refnud", "refund"),
        ("repeatable", "tool", "poll", None),
        ("agents.biling", "agent", "biling", "billing"),
        ("agents.biling.tools", "tool", "x*", None),
        ("agents.tri*.hands_to", "agent", "sales", None),
    ]
    assert "no agent matches 'biling'. Did you mean 'billing'?" in recorder.run_replay(policy).out


@needs_cel
def test_a_condition_on_arguments_is_judged_only_if_they_were_captured(recorder, monkeypatch):
    policy = NO_REFUNDS + 'when = "args.amount > 100"'
    serve(recorder.guard(), *REFUND)
    done = recorder.run_replay(policy)
    assert done.status == 0
    assert "Could not judge\n  constraint C1, in 1 request: its condition reads arg" in done.out
    assert recorder.replay(policy, "--strict").status == 1

    recorder.traces.unlink()
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    serve(recorder.guard(), *REFUND)
    assert recorder.replay(policy).status == 1
    assert SECRET not in recorder.run_replay(policy, "--json").out
    assert recorder.replay(NO_REFUNDS + 'when = "args.amount > 500"', "--strict").status == 0


@pytest.mark.parametrize(("answer", "gaps", "refused"), [(None, 1, 0), (True, 0, 0), (False, 0, 1)])
def test_an_approval_is_taken_from_the_recording(recorder, answer, gaps, refused):
    rule = Constraint("C1", "refund", unless_approved=True)
    asks = {"mode": "enforce", "constraints": [rule], "approver": lambda _: answer}
    serve(recorder.guard(**({} if answer is None else asks)), *REFUND)
    replayed = recorder.replay(NO_REFUNDS + "unless_approved = true")
    assert (replayed.status, len(replayed.gaps), len(replayed.refusals)) == (0, gaps, refused)


def test_requiring_the_users_words_is_not_passed_where_they_were_missing(recorder):
    serve(recorder.guard(), *REFUND)
    assert recorder.replay('max_hops = 3\nverbatim = "require"').gaps == {'verbatim = "require"'}


def test_a_budget_of_seconds_uses_the_recorded_time(recorder):
    guard = recorder.guard()
    with guard.request(TEXT):
        time.sleep(0.02)
        guard.tool(lambda: None, name="look")()
    assert recorder.replay("max_hops = 1\nbudget.seconds = 0.01").status == 1
    assert recorder.replay("max_hops = 1\nbudget.seconds = 3600", "--strict").status == 0
    recorder.drop_notes()
    assert recorder.replay("max_hops = 1\nbudget.seconds = 0.01").gaps == {"budget.seconds"}


def test_runs_that_would_share_a_budget_are_counted_together(recorder):
    def run(guard):
        look = guard.tool(lambda: None, name="look")
        guard.agent(name="a")(lambda task: look())

        async def main():
            with guard.request(TEXT):
                await asyncio.gather(*(guard.arun("a", f"Job {n}") for n in range(8)))

        asyncio.run(main())

    run(recorder.guard())
    assert recorder.replay("max_hops = 9\nbudget.tool_calls = 7").status == 1
    assert recorder.replay("max_hops = 9\nbudget.tool_calls = 8").status == 0
    recorder.draft()
    guard, found = recorder.enforcing()
    run(guard)
    assert found == []


def test_a_tool_that_the_apps_loop_runs_belongs_to_the_agent_that_picked_it(recorder):
    def run(guard):
        with guard.request(TEXT):
            guard.agent(name="a")(lambda task: [{"name": "look"}])(TEXT)
            guard.tool(lambda: None, name="look")()

    run(recorder.guard())
    replayed = recorder.replay("max_hops = 1\nagents.a.tools = []")
    assert replayed.decisions == {("tool_not_allowed", "blocked", "a", "look")}
    recorder.draft()
    guard, found = recorder.enforcing()
    run(guard)
    assert found == []


def test_taking_notes_fails_no_agent_whose_result_cannot_be_read(recorder):
    class Closed(dict):
        def values(self):
            raise OSError

    guard, result = recorder.guard(), Closed(a=1)
    with guard.request(TEXT):
        assert guard.agent(name="a")(lambda task: result)(TEXT) is result


def test_a_call_outside_any_request_fails_unless_the_policy_allows_it(recorder):
    serve(guard := recorder.guard(), *REFUND)
    guard.tool(lambda: None, name="warm_up")()
    replayed = recorder.replay("max_hops = 3")
    assert (replayed.status, replayed.decisions) == (1, {("no_request", "stopped", "", "warm_up")})
    draft = recorder.draft()
    assert "require_request = false" in draft
    assert recorder.replay(draft, "--strict").status == 0


@pytest.mark.skipif(not find_spec("cryptography"), reason="the core seals nothing")
def test_a_resumed_request_is_judged_with_its_earlier_hops(recorder):
    guard = recorder.guard(keys=["k" * 43 + "="])
    a, b, c = relays(guard, "abc")
    with guard.request(TEXT) as request:
        a(then=Handoff("b")), b(then=Handoff("c"))
        token = request.snapshot()
    with guard.resume(token):
        c(then=Handoff("a")), a()
    assert recorder.replay("max_hops = 2").decisions == {("hop_limit", "stopped", "c", "a")}
    assert recorder.replay("max_hops = 3\nmax_repeats = 1").gaps == {"max_repeats"}


@pytest.mark.parametrize("options", [{}, {"mode": "enforce"}])
def test_a_lost_span_is_no_pass(recorder, options):
    serve(recorder.guard(**options), *REFUND)
    recorder.edit_spans(lambda _, tags: tags.get("gen_ai.tool.name") != {"stringValue": "refund"})
    replayed = recorder.replay(NO_REFUNDS)
    assert (replayed.decisions, replayed.gaps) == (set(), {"every rule"})


@pytest.mark.parametrize(
    "note", ['{"at":3,"used":[0,', "[]", '{"at":1,"used":[-1,0,0,0]}', "\ud800"]
)
def test_a_damaged_note_counts_as_none(recorder, note):
    serve(recorder.guard(), ("billing", *["look"] * 3))
    assert recorder.replay("max_hops = 1\nmax_tool_repeats = 2").status == 1
    recorder.edit_spans(lambda _, tags: tags.update({"hopguard.replay": {"stringValue": note}}))
    replayed = recorder.replay("max_hops = 1\nmax_tool_repeats = 2")
    assert (replayed.status, replayed.gaps) == (0, {"max_tool_repeats"})


def test_the_traces_of_an_older_release_are_judged_as_far_as_they_go(recorder):
    recorder.traces = OLD
    replayed = recorder.replay("max_hops = 0")
    assert (replayed.status, {one[0] for one in replayed.decisions} >= {"hop_limit"}) == (1, True)
    replayed = recorder.replay("max_hops = 50\nbudget.tokens = 10")
    assert (replayed.status, "budget.tokens" in replayed.gaps) == (0, True)


def test_no_span_holds_text_or_anything_made_from_it(recorder):
    def attributes_for(text):
        guard = recorder.guard(budget=Budget(tool_calls=9))
        a, b = relays(guard, "ab")
        look = guard.tool(lambda what: None, name="look")
        with guard.request(text):
            a(text, then=Handoff("b", reason=text, task=text))
            b(text, then=lambda: [look(text), look(text)])
        found = []
        recorder.edit_spans(lambda _, attributes: found.append(attributes))
        recorder.traces.unlink()
        return re.sub(r'"milliseconds":\d+', "", str(found))

    first = attributes_for("My PIN is 1234.")
    assert '"call":1' in first
    assert first == attributes_for("My PIN is 9876.")


def test_with_several_guards_it_takes_the_policys_own_or_asks(recorder):
    serve(recorder.guard(name="shop"), *REFUND)
    serve(recorder.guard(name="help"), "triage")
    assert "Pick one with --guard: help, shop." in recorder.run_replay("max_hops = 0").err
    assert recorder.replay("max_hops = 0", "--guard", "help").status == 0
    replayed = recorder.replay('name = "shop"\nmax_hops = 0')
    assert (replayed.status, replayed.notes) == (
        1,
        ["Left out the requests of other guards: help."],
    )
    assert "no guard is called 'x'" in recorder.run_replay("max_hops = 0", "--guard", "x").err


def test_bad_input_and_nothing_to_judge_give_one_line_and_status_2(recorder):
    def refusal(done):
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
        return done.err

    assert "cannot read" in refusal(recorder.run_replay("max_hops = 1"))
    serve(recorder.guard(), *REFUND)
    assert "did you mean max_hops" in refusal(recorder.run_replay("max_hop = 1"))
    assert "comes first" in refusal(command("replay", recorder.traces, recorder.policy))
    recorder.edit_spans(lambda _, attributes: "hopguard.hops" not in attributes)
    assert "could judge nothing" in refusal(recorder.run_replay("max_hops = 1"))
    recorder.traces.write_text("")
    assert "found no spans" in refusal(recorder.run_replay("max_hops = 1"))


def test_names_stay_text_in_a_terminal(recorder):
    serve(recorder.guard(name="g\x1b[2J"), "a\x1b[2J\n[red]", ("b\u202e", "t\x07"))
    for policy in ("max_hops = 0", 'max_hops = 1\nagents."*".tools = ["t"]'):
        done = recorder.run_replay(policy)
        assert done.status == 1
        assert all(line.isprintable() for line in done.out.split("\n"))


def test_it_shows_progress_on_a_terminal(recorder):
    serve(recorder.guard(), *REFUND)
    recorder.policy.write_text("max_hops = 3")
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-m", "hopguard", "replay", recorder.policy, recorder.traces]
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run(arguments, stderr=theirs, stdout=subprocess.DEVNULL, env=environment, check=True)
    os.close(theirs)
    shown = b""
    while b"Replaying" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"Reading traces" in shown
