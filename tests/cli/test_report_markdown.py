"""`hopguard report --markdown`, read back by a Markdown parser. rich depends on that parser."""

import os
import re
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from opentelemetry.exporter.otlp.json.file.trace_exporter import FileSpanExporter

from hopguard import Guard, Handoff
from hopguard.cli._mermaid import label
from tests.chains.team import provider_for, team

AWKWARD = [
    "a|b",
    "`x` ``y```",
    "````",
    "<img src=x>",
    "[a](b) ![c](d)",
    "@someone #1 :smile: $$x$$",
    "__init__",
    "1. first",
    "- item",
    "www.example.com",
    "go direction TB",
    'x"] --> y["z',
    "%%{init: {}}%%",
    "fa:fa-car #35; &amp;",
    "end",
    " padded ",
    "trailing\\",
    "調査員",
]


@pytest.fixture
def page(tmp_path, command):
    def write(app, *options):
        provider = provider_for(FileSpanExporter(tmp_path / "traces"))
        app(provider)
        provider.shutdown()
        result = command("report", "--markdown", tmp_path / "traces", *options)
        assert (result.status, result.err) == (0, "")
        return result.out

    return write


def desk(*requests, **options):
    return lambda provider: list(map(team(provider, **options), requests))


def pairs(*routes, name="desk"):
    """An app that makes one request for each sender and receiver. The receiver calls a tool."""

    def app(provider):
        for sender, receiver in routes:
            guard = Guard(name=name, max_hops=1, mode="observe", tracer_provider=provider)
            tool = guard.tool(lambda: None, name=receiver)
            guard.agent(lambda task, to=receiver: Handoff(to, task="Go."), name=sender)
            guard.agent(lambda task, tool=tool: tool(), name=receiver)
            guard.run(sender, "Please help me with this.")

    return app


def parse(text):
    return MarkdownIt().enable(["table", "strikethrough"]).parse(text)


def chart(text):
    (found,) = (token.content for token in parse(text) if token.info == "mermaid")
    return found


def decode(text):
    return re.sub(r"#(\d+);", lambda code: chr(int(code[1])), text)


def arrows(text):
    names = dict(re.findall(r'(\w+)\(?\["(.*)"\]', chart(text)))
    found = re.findall(r'(\w+) (\S+)\|"(.*)"\| (\w+)', chart(text))
    return [(decode(names[a]), line, said, decode(names[b])) for a, line, said, b in found]


def test_the_graph_counts_hops_and_marks_the_refused(page):
    text = page(desk("b done", "b done", "b a b a", "nobody"))
    assert arrows(text) == [
        ("requests", "-->", "4", "a"),
        ("a", "-->", "4", "b"),
        ("a", "-.-x", "1 refused: unknown_receiver", "nobody"),
        ("b", "-->", "1", "a"),
        ("b", "-.-x", "1 refused: hop_limit", "a"),
    ]
    assert re.findall(r"linkStyle (\d) stroke:red", text) == ["2", "4"]
    assert text.index("```mermaid") < text.index("| 4 | `a` | `b` |") < text.index("REFUSED")


def test_an_observed_hop_is_not_called_refused(page):
    text = page(desk("b c done", mode="observe", max_hops=1))
    assert arrows(text)[2:] == [
        ("b", "-.->", "1 would be refused: hop_limit", "c"),
        ("b", "-->", "1", "c"),
    ]


def test_a_lone_agent_is_drawn_and_a_blocked_tool_is_no_edge(page):
    assert arrows(page(desk("erase"))) == [("requests", "-->", "1", "a")]


def test_with_no_agent_there_is_no_graph(page):
    def app(provider):
        with Guard(max_hops=1, tracer_provider=provider).request("Hello."):
            pass

    text = page(app, "--chains", "0")
    assert "1 chain (1 finished)." in text
    assert "mermaid" not in text and "### Chains" not in text


def test_the_page_has_every_part_of_the_terminals_report(page, command, tmp_path):
    text = page(desk("b read", "b a b a b erase", mode="observe"))
    headings = re.findall(r"^### (.*)", text.replace("`", ""), re.MULTILINE)
    terminal = command("report", tmp_path / "traces").out.splitlines()
    assert len(headings) == 10 and set(headings) <= set(terminal)
    assert "`max_hops=1` would have stopped" in text


@pytest.mark.parametrize("name", AWKWARD)
def test_a_name_stays_text(page, name):
    text = page(pairs(("first", name), name=name))
    inline = [child for token in parse(text) for child in token.children or []]
    assert {token.type for token in inline} == {"text", "code_inline"}
    assert not [token for token in parse(text) if token.type == "html_block"]
    # The heading, the edge, the tool's agent, the tool, and what enforcing would add.
    assert [token.content for token in inline if token.type == "code_inline"].count(name) == 5
    assert arrows(text)[1] == ("first", "-->", "1", name)
    assert re.fullmatch(r"(#\d+;|[^\W_]+([ _.-][^\W_]+)*)+", label(name))


def test_what_mermaid_would_obey_inside_quotes():
    assert label("go direction TB") == "go direction#32;TB"
    assert label("www.example.com") == "www#46;example.com"
    assert label("Senior data_analyst-2") == "Senior data_analyst-2"


def test_a_name_adds_no_line_and_no_cell(page):
    text = page(pairs(("first", "a\\|b\n```\n# c")))
    assert r"| 1 | `first` | ````a\\x7cb\n```\n# c```` |" in text
    assert "h1" not in [token.tag for token in parse(text)]


@pytest.mark.parametrize(
    ("padding", "full"), [("", True), ("\U0010ffff" * 60, False)], ids=["many", "long"]
)
def test_a_big_team_stays_within_mermaids_limits(page, padding, full):
    def app(provider):
        pairs(*((f"s{n}{padding}", f"r{n}{padding}") for n in range(260)))(provider)
        desk("b done", "b done", "b a b a")(provider)

    text = page(app)
    drawn = arrows(text)
    assert len(chart(text)) <= 50_000 and (len(drawn) == 100) == full
    assert f"leaves out {524 - len(drawn)} less used arrows" in text
    assert {("a", "-->", "4", "b"), ("b", "-.-x", "1 refused: hop_limit", "a")} <= set(drawn)


def test_the_page_is_utf8_in_any_locale_and_keeps_the_notes(page, tmp_path):
    page(pairs(("first", "調査員")))
    with open(tmp_path / "traces", "a") as file:
        file.write('{"resourceSpans": [')
    arguments = [sys.executable, "-m", "hopguard", "report", "--markdown", tmp_path / "traces"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    text = subprocess.check_output(arguments, env=environment).decode("utf-8")
    assert '["調査員"]' in text and "## Notes" in text


def test_markdown_and_json_are_refused_together(command):
    result = command("report", "--markdown", "--json", "traces")
    assert result.status == 2 and "not allowed with" in result.err
