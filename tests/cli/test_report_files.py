"""`hopguard report` on files as they come: from Tempo, packed, cut short, or too large."""

import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import pytest
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from hopguard.cli import _documents
from tests.chains.team import provider_for, team


@pytest.fixture
def plain(tmp_path):
    provider = provider_for(FileSpanExporter(tmp_path / "plain"))
    ask = team(provider)
    for text in ("b erase", "b a b a", "b crash"):
        ask(text)
    provider.shutdown()
    return tmp_path / "plain"


@pytest.fixture
def read(tmp_path, command):
    def run(data):
        (tmp_path / "saved").write_bytes(data)
        result = command("report", "--json", tmp_path / "saved")
        assert (result.status, result.err) == (0, "")
        return json.loads(result.out).values()

    return run


def documents(data):
    return [json.loads(line) for line in data.splitlines()]


def resources(data):
    return [one for document in documents(data) for one in document["resourceSpans"]]


def dump(document, **options):
    return json.dumps(document, **options).encode()


FORMS = {
    "Tempo 1": lambda data: dump({"batches": resources(data)}),
    "Tempo 2": lambda data: dump({"trace": {"resourceSpans": resources(data)}, "metrics": {}}),
    "Tempo 2, with a trace not found": lambda data: b'{"trace": {}, "metrics": {}}' + data,
    "gzip": gzip.compress,
    "gzip files joined": lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
    "gzip of UTF-16": lambda data: gzip.compress(data.decode().encode("utf-16")),
    "each indented": lambda data: b"\n".join(dump(one, indent=1) for one in documents(data)),
    "byte-order marks joined": lambda data: data.replace(b"\n", b"\n\xef\xbb\xbf"),
}


@pytest.mark.parametrize("chunk", [7, _documents.CHUNK])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_figures(plain, read, report, monkeypatch, form, chunk):
    monkeypatch.setattr(_documents, "CHUNK", chunk)
    guards, notes = read(FORMS[form](plain.read_bytes()))
    assert (guards, notes) == ([report(plain)], [])


def test_gzip_on_standard_input(plain, report, monkeypatch):
    packed = io.BytesIO(gzip.compress(plain.read_bytes()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(packed))
    assert report("-") == report(plain)


def test_a_last_line_that_is_cut_anywhere_is_skipped_with_a_note(plain, read, report):
    data, whole = plain.read_bytes(), report(plain)
    last = '{"resourceSpans": [{"é": -1.5, "x": "\\u00e9", "y": true}]}'.encode()
    for length in range(1, len(last)):
        guards, (note,) = read(data + last[:length])
        assert guards == [whole]
        assert f"line {len(data.splitlines()) + 1}," in note and "half written" in note


def test_a_newly_rotated_file_may_hold_only_half_a_line(plain, tmp_path, command):
    (tmp_path / "new").write_bytes(plain.read_bytes()[:50])
    result = command("report", plain, tmp_path / "new")
    assert result.status == 0 and "half written" in " ".join(result.out.split())


def test_a_gzip_file_that_is_still_being_written(plain, read, report):
    guards, (note,) = read(gzip.compress(plain.read_bytes())[:-8])
    assert guards == [report(plain)] and "ends too soon" in note


BAD = {
    "line 1, column 17: not valid JSON": lambda data: b'{"resourceSpans"]\n' + data,
    "line 3, column 1: not valid JSON": lambda data: b'{}\n{"resourceSpans":[\n}\n' + data,
    "line 2, column 1: not valid JSON": lambda data: b"{}\nDone.",
    "plain, line 2, column": lambda data: data.splitlines()[0] + b'\n{"resourceSpans": [],}\n',
    "damaged gzip": lambda data: gzip.compress(data)[:-8] + bytes(8),
    "Fetch each trace": lambda data: b'{"traces": [{"traceID": "1"}], "metrics": {}}',
}


@pytest.mark.parametrize("cause", BAD)
def test_other_damage_is_refused(plain, refusal, cause):
    plain.write_bytes(BAD[cause](plain.read_bytes()))
    assert cause in refusal("report", plain)


def test_memory_does_not_grow_with_the_file(plain, command):
    text, peaks = plain.read_text(), []
    for copies in (20, 200):
        ids = (text.replace('"traceId":"', f'"traceId":"{n:04}') for n in range(copies))
        plain.write_text("".join(ids))
        tracemalloc.start()
        assert f"{3 * copies} chains" in command("report", plain).out
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < plain.stat().st_size / 10


def test_running_out_of_memory_gets_one_line(tmp_path):
    (tmp_path / "one.gz").write_bytes(gzip.compress(b" " * 2**20) * 1000)
    program = (
        "import resource, sys; from hopguard.cli import main; "
        "resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28)); sys.exit(main())"
    )
    arguments = [sys.executable, "-c", program, "report", tmp_path / "one.gz"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "ran out of memory" in line
