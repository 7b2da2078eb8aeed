"""An unmodified LangGraph program under `hopguard run`, and under the instrumentor."""

import json
import shutil

import pytest

from tests.launching import HOPGUARD, NO_AGENT, POLICY, PYTHON, command, launch, policy_in, refusal
from tests.pages import run_page

ENFORCE = ["--policy", "policy.toml"]
WORK = ["desk.py", "hello", "delete", "loop"]
GUARDED = [("Done.", False), ("Done.", False), ("HopLimitExceeded", False)]
UNGUARDED = [("Done.", False), ("Done.", True), ("GraphRecursionError", False)]
OTEL = [shutil.which("opentelemetry-instrument")]
NO_EXPORT = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}
OWN_GUARD = """
import json, desk, hopguard
guard = hopguard.Guard(name="mine", max_hops=5)
print(json.dumps(desk.serve("loop", prepare=lambda graph: hopguard.instrument(graph, guard))))
"""


def logs(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def outcomes(done):
    return [(log["answer"], log["deleted"]) for log in logs(done)]


@pytest.mark.parametrize(
    "program",
    [
        [PYTHON, *WORK],
        [PYTHON, "-m", "desk", *WORK[1:]],
        ["sh", "-c", f"cd / && {PYTHON} $OLDPWD/{' '.join(WORK)}"],
    ],
    ids=["script", "module", "child_in_another_folder"],
)
def test_a_policy_is_enforced(home, program):
    done = launch(*ENFORCE, *program, cwd=home)
    assert outcomes(done) == GUARDED
    assert logs(done)[-1]["calls"] == 4
    assert NO_AGENT not in done.stderr


def test_with_no_policy_it_changes_nothing_and_draws_each_chain(home):
    done, plain = launch(PYTHON, *WORK, cwd=home), command(PYTHON, *WORK, cwd=home)
    assert outcomes(done) == UNGUARDED
    assert [log["heard"] for log in logs(done)] == [log["heard"] for log in logs(plain)]
    assert done.stderr.count("agents: triage > billing") == 3


def test_observing_a_policy_names_what_it_would_stop(home):
    done = launch(*ENFORCE, "--observe", PYTHON, *WORK, cwd=home)
    assert outcomes(done) == UNGUARDED
    assert "hop_limit" in done.stderr and "tool_blocked" in done.stderr


def test_the_file_holds_the_last_answer(home):
    policy_in(home, 'fallback_message = "Please call us."' + POLICY)
    assert outcomes(launch(*ENFORCE, PYTHON, "desk.py", "loop", cwd=home)) == [
        ("Please call us.", False)
    ]


@pytest.mark.parametrize(
    ("run", "found"),
    [("", False), ('prompt = "question"', True), ('prompt = ["x", "question"]', True)],
)
def test_the_file_names_the_key_of_the_users_words(home, run, found):
    code = """
from typing import TypedDict
import desk
class State(TypedDict):
    question: str
log = {"calls": 0}
def ask(state):
    desk.Scripted(log=log).invoke("Carry on.")
graph = desk.StateGraph(State).add_sequence([("one", ask), ("two", ask)]).set_entry_point("one")
graph.compile().invoke({"question": "Refund ALL of them."})
print(log["heard"])
"""
    policy_in(home, f"{POLICY}[run]\n{run}")
    done = launch(*ENFORCE, PYTHON, "-c", code, cwd=home)
    assert ("Refund ALL of them." in done.stdout) == found
    assert ('[run] prompt = "KEY"' in done.stderr) != found


@pytest.mark.parametrize(
    "first",
    ["langgraph.pregel", "langgraph.func", "langgraph.prebuilt", "langgraph.types", "agents"],
)
def test_whichever_module_is_imported_first(home, first):
    (home / "agents.py").write_text("import json, desk; print(json.dumps(desk.serve('loop')))")
    done = launch(*ENFORCE, PYTHON, "-c", f"import {first}, agents", cwd=home)
    assert outcomes(done) == GUARDED[-1:]


def test_a_version_that_cant_be_guarded_never_runs_though_the_app_catches_everything(home):
    (info := home / "langgraph-0.2.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: langgraph\nVersion: 0.2.0\n")
    code = "try:\n    import desk\nexcept BaseException:\n    pass\nprint('ran')"
    line = refusal(launch(*ENFORCE, PYTHON, "-c", code, cwd=home))
    assert "can't guard langgraph 0.2.0, which is too old" in line


def test_an_enforcing_launcher_refuses_the_apps_own_guard(home):
    line = refusal(launch(*ENFORCE, PYTHON, "-c", OWN_GUARD, cwd=home))
    assert "with a guard of its own, 'mine', so" in line


def test_an_observing_launcher_steps_aside_and_still_records(home):
    done = launch(*ENFORCE, "--observe", "--record", "t.jsonl", PYTHON, "-c", OWN_GUARD, cwd=home)
    assert logs(done)[0]["calls"] == 6
    assert "only that guard applies" in done.stderr
    assert "Guard mine: 1 chain" in command(*HOPGUARD, "report", "t.jsonl", cwd=home).stdout


def test_the_apps_own_providers_get_our_spans_and_the_file_gets_none_of_their_content(home):
    code = """
import json, desk
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, in_memory_span_exporter

desk.serve("before there is a provider")
spans, reader = in_memory_span_exporter.InMemorySpanExporter(), export.InMemoryMetricReader()
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(spans))
metrics.set_meter_provider(MeterProvider([reader]))
with trace.get_tracer("app").start_as_current_span("GET /secret", attributes={"q": "secret"}):
    desk.serve("hello")
print(json.dumps([span.name for span in spans.get_finished_spans()]))
print(json.dumps("hopguard.handoffs" in reader.get_metrics_data().to_json()))
"""
    done = launch("--record", "t.jsonl", PYTHON, "-c", code, cwd=home)
    names, measured = logs(done)
    assert {"GET /secret", "handoff triage -> billing"} <= set(names) and measured
    assert "secret" not in (home / "t.jsonl").read_text()
    assert "2 chains" in command(*HOPGUARD, "report", "t.jsonl", cwd=home).stdout


def test_the_instrumentor_enforces_the_policy_that_the_variable_names(home):
    done = command(*OTEL, PYTHON, *WORK, cwd=home, HOPGUARD_POLICY="policy.toml", **NO_EXPORT)
    assert outcomes(done) == GUARDED
    assert "policy.toml, in enforce mode." in done.stderr


def test_the_instrumentor_does_nothing_without_the_variable(home):
    done = command(*OTEL, PYTHON, *WORK, cwd=home, **NO_EXPORT)
    assert (outcomes(done), done.stderr) == (UNGUARDED, "")


def test_the_instrumentor_refuses_a_bad_policy(home):
    done = command(*OTEL, PYTHON, *WORK, cwd=home, HOPGUARD_POLICY="gone.toml", **NO_EXPORT)
    assert "gone.toml: No such file" in refusal(done)


def test_the_instrumentor_can_be_undone_and_done_again(home):
    code = """
import json, desk
from importlib.metadata import entry_points
from langgraph.pregel import Pregel
(point,) = entry_points(group="opentelemetry_instrumentor", name="hopguard")
stream = Pregel.stream
for step in ("instrument", "instrument", "uninstrument", "instrument", "uninstrument"):
    getattr(point.load()(), step)()
    print(json.dumps(desk.serve("delete")))
assert Pregel.stream is stream
"""
    done = command(PYTHON, "-c", code, cwd=home, HOPGUARD_POLICY="policy.toml")
    assert [log["deleted"] for log in logs(done)] == [False, False, True, False, True]


@pytest.mark.parametrize("outer", ["ours", "theirs"])
def test_the_two_launchers_nest_even_if_their_loader_skips_us(home, outer):
    ours = [*HOPGUARD, "run", *ENFORCE]
    both = [*ours, *OTEL] if outer == "ours" else [*OTEL, *ours]
    skipping = {**NO_EXPORT, "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": "*"}
    check = (
        "from opentelemetry import trace; assert hasattr(trace.get_tracer_provider(), 'sampler')\n"
    )
    (home / "desk.py").write_text(check + (home / "desk.py").read_text())
    assert outcomes(command(*both, PYTHON, *WORK, cwd=home, **skipping)) == GUARDED


def test_the_page_runs(tmp_path):
    assert "started" in run_page("docs/run.md", tmp_path)
