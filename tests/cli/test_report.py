"""`hopguard report` on files: OTLP from OpenTelemetry's own exporter, and Jaeger's own JSON."""

import bz2
import io
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from tests.chains.team import provider_for, team

# What Jaeger 1.31 answered at /api/traces for the requests in SAMPLE, sent to it over Zipkin.
JAEGER = Path(__file__).with_name("jaeger.json")
SAMPLE = ["b erase", "b a b a"]


@pytest.fixture
def traces(tmp_path):
    def write(*requests, file="traces.jsonl", **options):
        provider = provider_for(FileSpanExporter(tmp_path / file))
        ask = team(provider, **options)
        for text in requests:
            ask(text)
        provider.shutdown()
        return tmp_path / file

    return write


def without_ids(summary):
    for item in (*summary["chains"], *summary["violations"]):
        item.update(trace_id=None, start_unix_nano=None, used=None)
    return summary | {"costs": None}  # the sample is from a release that counted nothing


def test_the_figures(traces, report):
    found = report(traces("b done", "b done", "b c read", "erase", "b a b a", "b crash"))
    assert (found["guard"], found["requests"], found["healthy"]) == ("desk", 6, 4)
    assert found["outcomes"] == {"finished": 4, "stopped": 1, "failed": 1}
    assert [tuple(edge.values()) for edge in found["edges"]] == [
        ("a", "b", 6),
        ("b", "a", 1),  # and one refused, which is no edge
        ("b", "c", 1),
    ]
    assert [tuple(v.values())[:-1] for v in found["violations"]] == [
        ("hop_limit", "enforce", "b", "a", [], "stopped", 1),
        ("tool_blocked", "enforce", "a", "erase", ["C1"], "blocked", 1),
    ]
    spread = [tuple(row.values()) for row in found["spread"]]
    assert spread == [(0, 1, 0), (1, 2, 1), (2, 1, 0), (3, 0, 1)]
    assert found["advice"]["max_hops"] == 2


def test_the_printed_report(traces, command):
    result = command("report", traces("b done", "b done", "b a b a"))
    assert (result.status, result.err) == (0, "")
    assert result.out.startswith("Guard desk: 3 chains (2 finished, 1 stopped)")
    assert result.out.index("REFUSED hop_limit") < result.out.index("2 like this")
    assert "max_hops=1 would have stopped no healthy request, of 2 read." in result.out
    assert all(len(line) <= 80 and line == line.rstrip() for line in result.out.splitlines())


@pytest.mark.parametrize("guess", [0, 1, 2, 3])
def test_the_suggested_limit_is_the_least_that_stops_no_healthy_run(traces, report, guess):
    healthy = ["b done", "b a done", "b a c erase"]
    observed = traces(*healthy, "b a b a b a b crash", mode="observe", max_hops=guess)
    limit = report(observed)["advice"]["max_hops"]
    assert report(traces(*healthy, file="at", max_hops=limit))["outcomes"] == {"finished": 3}
    assert "stopped" in report(traces(*healthy, file="under", max_hops=limit - 1))["outcomes"]


@pytest.mark.parametrize(
    ("requests", "options", "said"),
    [
        (["b done", "b a b a done"], {"max_hops": 9}, ["max_hops=4 would", "max_hops=1 is enough"]),
        (["b done", "b a b a done"], {"mode": "observe"}, ["max_hops=1 would", "then finished"]),
        (["b done", "b c done"], {"max_hops": 1}, ["max_hops=1 would", "no sign of ping-pong"]),
        (["crash"], {}, ["no max_hops to suggest"]),
    ],
)
def test_the_advice_says_what_it_cannot_know(traces, command, requests, options, said):
    out = " ".join(command("report", traces(*requests, **options)).out.split())
    assert [text for text in said if text not in out] == []


def test_a_long_chain_is_drawn_by_its_ends_and_its_violation(traces, command):
    out = command("report", traces("b a " * 30 + "done", mode="observe", max_hops=20)).out
    assert all(text in out for text in ("hop 1\n", "hop 21  OBSERVED", "hop 60", "29 more steps"))
    assert "hop 30" not in out


def test_jaeger_with_stringified_tags_agrees_with_otlp(traces, report):
    tags = json.loads(JAEGER.read_text())["data"][0]["spans"][0]["tags"]
    assert {tag["type"] for tag in tags if tag["key"].startswith("hopguard.")} == {"string"}
    assert without_ids(report(JAEGER)) == without_ids(report(traces(*SAMPLE)))


def typed(text):
    """As Jaeger shows spans that reached it over OTLP."""
    document = json.loads(text)
    for tag in (t for trace in document["data"] for s in trace["spans"] for t in s["tags"]):
        if tag["key"].startswith("hopguard.") and (
            tag["value"].isdigit() or tag["value"] == "true"
        ):
            tag["value"] = json.loads(tag["value"])
    return json.dumps(document).encode()


SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "indented": lambda text: json.dumps(json.loads(text), indent=2).encode(),
    "jq .data": lambda text: json.dumps(json.loads(text)["data"]).encode(),
    "jq .data[]": lambda text: "\n".join(map(json.dumps, json.loads(text)["data"])).encode(),
    "twice": lambda text: f"{text}\n\n{text}".encode(),
    "beside metrics": lambda text: f'{{"resourceMetrics": []}}\n{{}}\n{text}'.encode(),
    "spans renamed": lambda text: text.replace('"operationName":"', '"operationName":"x').encode(),
    "typed tags": typed,
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(tmp_path, report, form):
    (tmp_path / "saved").write_bytes(SAVED[form](JAEGER.read_text()))
    assert report(tmp_path / "saved") == report(JAEGER)


def test_a_trace_split_over_rotated_files(traces, tmp_path, report):
    whole = traces(*SAMPLE)
    lines = whole.read_text().splitlines()
    (tmp_path / "old").write_text("\n".join(lines[:3]))
    (tmp_path / "new").write_text("\n".join(lines[3:]))
    assert report(tmp_path / "new", tmp_path / "old") == report(whole)


def test_standard_input(report, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(JAEGER.read_bytes())))
    assert report("-") == report(JAEGER)


def test_guards_are_reported_apart(traces, command, report, refusal):
    files = traces("b done", file="1", name="one"), traces("b c done", file="2", name="two")
    assert command("report", *files).out.count("Guard ") == 2
    assert report(*files, "--guard", "two")["advice"]["max_hops"] == 2
    assert "Found: one, two" in refusal("report", *files, "--guard", "three")


def test_names_in_a_file_are_text(traces, command):
    path = traces("[bold]\x1b[2J done", names=["a", "[bold]\x1b[2J"], name="\x07:bell:")
    out = command("report", path).out
    assert r"Guard \x07:bell:" in out
    assert out.count(r"[bold]\x1b[2J") == 4
    assert "\x1b" not in out + command("report", "--json", path).out


BAD = {
    "found no spans": b"",
    "line 1, column 1: not valid JSON": b"<html>",
    "line 2, column 18: not valid JSON": b'{"resourceSpans": []}\n{"resourceSpans":',
    "Unpack it": bz2.compress(b"{}"),
    'expected "resourceSpans"': b'{"name": "package"}',
    "expected an object": b"[1]",
    "wrong type": b'{"resourceSpans": 3}',
    "'traceID' is missing": b'{"data": [{"spans": [{}]}]}',
    "nested too deeply": b"[" * 100_000,
    r"Jaeger: not\nfound": b'{"data": null, "errors": [{"code": 404, "msg": "not\\nfound"}]}',
    "none from hopguard": JAEGER.read_bytes().replace(b"hopguard", b"other"),
    "hopguard.depth is 'x1'": JAEGER.read_bytes()
    .replace(b'depth","type":"string","value":"', b'depth","type":"string","value":"x')
    .replace(b"x3", b"x1"),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_gets_one_line(tmp_path, refusal, cause):
    (tmp_path / "bad.json").write_bytes(BAD[cause])
    line = refusal("report", tmp_path / "bad.json")
    assert cause in line
    assert "bad.json" in line


def test_what_is_no_file(tmp_path, refusal):
    assert "No such file" in refusal("report", tmp_path / "missing")
    assert "directory" in refusal("report", tmp_path)
    assert "starts with http://" in refusal("report", "localhost:16686")


@pytest.mark.parametrize(
    "option", ["--since=soon", "--since=99999999d", "--limit=0", "--chains=-1"]
)
def test_a_bad_option(command, option):
    result = command("report", JAEGER, option)
    assert result.status == 2
    assert f"argument {option.split('=')[0]}" in result.err


def test_progress_goes_to_the_terminal_and_not_into_the_json():
    screen, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "hopguard", "report", "--json", JAEGER]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as run:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as file, suppress(OSError):
            while chunk := file.read(4096):
                shown += chunk
        assert json.load(run.stdout)["guards"][0]["requests"] == 2
    assert b"Reading traces" in shown


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_closed_pipe_gets_no_traceback(options):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "hopguard", "report", JAEGER, *options]
    assert subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)
