"""What `hopguard report` says that enforcing would add."""

import json

import pytest
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from hopguard import Constraint, Guard
from tests.chains.team import provider_for

REQUESTS = ["Book Oslo, passport X123.", "Book Rome for two, on the card 4111 1111.", "Oslo hotels"]
TASK = "Oslo hotels"  # the last request needs no restoring


@pytest.fixture
def trips(tmp_path):
    """Runs a planner that gives each worker a short task. Returns the file and what they read."""

    def run(workers=("search",), *, mode="observe", setup="", rules=True, file="traces"):
        provider = provider_for(FileSpanExporter(tmp_path / file))
        constraints = [Constraint(id="C1", forbids="pay")] if rules else []
        guard = Guard(max_hops=3, mode=mode, constraints=constraints, tracer_provider=provider)
        exec(setup, {"guard": guard})
        read = {name: [] for name in workers}

        def worker(name):
            return guard.agent(lambda task: read[name].append(task), name=name)

        team = [worker(name) for name in workers]

        @guard.agent
        def planner(task):
            for member in team:
                member(TASK)

        for text in REQUESTS:
            guard.run("planner", text)
        provider.shutdown()
        return tmp_path / file, read

    return run


def rewritten(path, change):
    """The same traces, with `change` applied to each span's list of attributes."""
    documents = [json.loads(line) for line in path.read_text().splitlines()]
    for document in documents:
        for span in document["resourceSpans"][0]["scopeSpans"][0]["spans"]:
            span["attributes"] = change(span["attributes"])
    copy = path.with_suffix(".changed")
    copy.write_text(json.dumps(documents))
    return copy


def as_released(attributes):
    return [one for one in attributes if "would_add" not in one["key"]]


def text_of(attribute):
    return str(*attribute["value"].values())


def declarations(out):
    return [line.strip() for line in out.splitlines() if line.startswith("  guard.declare(")]


def test_the_figures_are_what_enforcing_adds(trips, report):
    search, planner = report(trips()[0])["would_add"]
    _, read = trips(mode="enforce", file="enforced")
    sizes = sorted(len(prompt) - len(TASK) for prompt in read["search"])
    assert search == {
        "agent": "search",
        "runs": 3,
        "added": 3,
        "with_words": 2,
        "withheld": 0,
        "median_characters": sizes[1],
        "max_characters": sizes[2],
        "total_characters": sum(sizes),
        "unmeasured": 0,
        "unmeasured_missing": 0,
    }
    assert (planner["agent"], planner["runs"], planner["added"]) == ("planner", 3, 0)


def test_a_run_that_needs_nothing_is_not_counted(trips, report):
    search, _ = report(trips(rules=False)[0])["would_add"]
    assert (search["runs"], search["added"], search["with_words"]) == (3, 2, 2)


def test_it_names_who_would_get_the_words_and_never_prints_them(trips, command):
    path, _ = trips()
    out = command("report", path).out
    assert "1 agent would start to receive the user's words." in out
    assert declarations(out) == ['guard.declare("search", verbatim="withhold")']
    assert all(len(line) <= 80 and line == line.rstrip() for line in out.splitlines())
    assert "passport" not in out + command("report", "--json", path).out


@pytest.mark.parametrize(
    "name",
    [
        "search",
        "Analyst [EU]",
        "*",
        "othe? [x]",
        'a"); raise SystemExit #\\',
        "[bold]\x1b[2J\n\u202e:bell:",
        "検索 🔎",
        "long name " * 60,
    ],
    ids=lambda name: ascii(name[:20]),
)
def test_the_printed_line_withholds_from_that_agent_alone(trips, command, name):
    out = command("report", trips([name])[0]).out
    assert all(line.isprintable() for line in out.split("\n"))
    (line,) = declarations(out)
    _, read = trips([name, "other x"], mode="enforce", setup=line, file="enforced")
    assert "passport" not in read[name][0]
    assert "passport" in read["other x"][0]


def test_an_agent_that_is_already_withheld_from(trips, command, report):
    path, _ = trips(setup='guard.declare("s*", verbatim="withhold")')
    search, _ = report(path)["would_add"]
    assert (search["added"], search["with_words"], search["withheld"]) == (3, 0, 3)
    out = command("report", path).out
    for text in ("search  request withheld", "0 (3 withheld)", "to no agent's prompt"):
        assert text in out
    assert declarations(out) == []


def test_enforced_traces_have_no_such_section(trips, command, report):
    path, _ = trips(mode="enforce")
    assert report(path)["would_add"] == []
    assert "enforcing" not in command("report", path).out


def test_many_agents_are_counted_though_not_all_are_listed(trips, command, report):
    path, _ = trips([f"w{number}" for number in range(20)])
    out = command("report", path).out
    assert "20 agents would start" in out
    assert "... and 5 more: see --json." in out
    assert len(report(path)["would_add"]) == 21


@pytest.mark.parametrize("spell", [str, str.lower], ids=["True", "true"])
def test_attributes_that_came_as_strings(trips, report, spell):
    def strings(attributes):
        return [{**one, "value": {"stringValue": spell(text_of(one))}} for one in attributes]

    path, _ = trips()
    assert report(rewritten(path, strings))["would_add"] == report(path)["would_add"]


@pytest.mark.parametrize(("size", "words"), [(12, True), (12.0, True), ("12", "true")])
def test_jaegers_tags(tmp_path, report, size, words):
    tags = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "search",
        "hopguard.would_add.characters": size,
        "hopguard.would_add.words": words,
    }
    span = {"traceID": "1", "spanID": "2", "startTime": 0}
    span["tags"] = [{"key": key, "value": value} for key, value in tags.items()]
    (tmp_path / "jaeger").write_text(json.dumps({"data": [{"spans": [span]}]}))
    (search,) = report(tmp_path / "jaeger")["would_add"]
    assert (search["with_words"], search["total_characters"]) == (1, 12)


def test_older_traces_are_not_taken_for_an_all_clear(trips, command, report):
    path = rewritten(trips()[0], as_released)
    figures = [
        (a["runs"], a["unmeasured"], a["unmeasured_missing"]) for a in report(path)["would_add"]
    ]
    assert figures == [(0, 3, 0), (0, 3, 2)]
    out = command("report", path).out
    assert "No figures for 6 agent runs" in out
    assert out.endswith("may get them:\n  search\n")
    assert "no agent's prompt" not in out


def test_older_traces_do_not_dilute_newer_ones(trips, report):
    older = rewritten(trips(file="older")[0], as_released)
    newer, _ = trips()
    alone = report(newer)["would_add"][0]
    assert report(older, newer)["would_add"][0] == alone | {
        "unmeasured": 3,
        "unmeasured_missing": 2,
    }
