"""`Guard(spans="handoffs")` beside each tracer, whichever of the two is set up first."""

import functools
import json
import os
import subprocess
import sys

import pytest

from tests.pages import ROOT

TRACERS = ["openinference", "openllmetry", "langfuse", "logfire"]
WORKFLOW, HANDOFF = "invoke_workflow agents", "handoff triage -> billing"
OURS = {
    "healthy": {WORKFLOW: None, HANDOFF: None},
    "streamed": {WORKFLOW: None, HANDOFF: None},
    "blocked": {WORKFLOW: "tool_blocked", HANDOFF: None, "execute_tool wipe": "tool_blocked"},
    "stopped": {WORKFLOW: "hop_limit", HANDOFF: None, "handoff billing -> triage": "hop_limit"},
}
each_tracer = pytest.mark.parametrize("tracer", TRACERS)
each_order = pytest.mark.parametrize("first", ["tracer", "hopguard"])


@functools.cache
def run(tracer, first):
    theirs = "OTEL_", "LANGFUSE_", "LOGFIRE_", "TRACELOOP_", "OPENAI_"
    done = subprocess.run(
        [sys.executable, "-m", "tests.tracers.app", tracer, first],
        cwd=ROOT,
        env={name: value for name, value in os.environ.items() if not name.startswith(theirs)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {**json.loads(done.stdout.splitlines()[-1]), "log": done.stderr}


def their_tree(spans):
    """Each span of theirs with its parent's name. Our workflow span counts as no parent."""
    names = {span["id"]: span["name"] for span in spans if span["name"] != WORKFLOW}
    return sorted((s["name"], names.get(s["parent"], "")) for s in spans if not s["ours"])


@each_order
@each_tracer
@pytest.mark.parametrize("scene", OURS)
def test_we_add_only_the_workflow_the_handoffs_and_the_violations(tracer, first, scene):
    ours = [span for span in run(tracer, first)["guarded"][scene] if span["ours"]]
    assert len(ours) == len(OURS[scene])
    assert {s["name"]: s["attributes"].get("hopguard.violation") for s in ours} == OURS[scene]


@each_order
@each_tracer
@pytest.mark.parametrize("scene", OURS)
def test_a_run_is_one_trace_with_no_orphan(tracer, first, scene):
    spans = run(tracer, first)["guarded"][scene]
    ids = {span["id"] for span in spans}
    (root,) = [span for span in spans if span["parent"] not in ids]
    assert (root["name"], root["parent"]) == (WORKFLOW, None)
    assert root["attributes"]["hopguard.spans"] == "handoffs"
    assert {span["trace"] for span in spans} == {root["trace"]}


@each_order
@each_tracer
@pytest.mark.parametrize("scene", ["healthy", "streamed", "blocked"])
def test_their_tree_is_as_it_is_without_the_guard(tracer, first, scene):
    unguarded = their_tree(run(tracer, "tracer")["unguarded"][scene])
    assert len(unguarded) >= 4
    assert their_tree(run(tracer, first)["guarded"][scene]) == unguarded


@each_order
@each_tracer
def test_only_the_violations_are_logged(tracer, first):
    lines = run(tracer, first)["log"].splitlines()
    assert [line for line in lines if " in guard 'agents'" not in line] == []


@each_order
def test_metrics_and_the_agents_name_reach_logfire(first):
    found = run("logfire", first)
    for name in ("handoffs", "violations", "violation.last_time", "request.hops"):
        assert f'"hopguard.{name}"' in found["metrics"]
    (query,) = [span for span in found["guarded"]["healthy"] if span["name"] == "query"]
    assert query["attributes"]["gen_ai.agent.name"] == "billing"
