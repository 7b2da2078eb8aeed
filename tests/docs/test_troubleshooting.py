"""docs/troubleshooting.md has every error and warning, in the words that the source uses."""

import ast
import functools
import re

import hopguard
from tests.pages import ROOT, blocks, read

PAGE = "docs/troubleshooting.md"
SOURCE = ROOT / "src/hopguard"
GAP = "…"  # a part of a message that varies, or that the page leaves out

WARNS = re.compile(r"(.*\.)?(warn_once|cannot_guard|warn|_?logger\.(warning|error|exception))")
LAUNCHER_WARNS = re.compile(r"(watcher\.)?(say|refuse|report)")

# These files log text that was built elsewhere. Each is listed with how those messages start.
BUILT_ELSEWHERE = {
    "_api/agent.py": ["… and … are both the agent"],
    "_runtime/config.py": ["Rules are set for", "Constraint … names"],
    "adapters/asgi.py": ["Guard(store=...) failed to"],
    # These only pass on their caller's message, or a ConfigurationError's.
    "_launch/hooks.py": [],
    "_launch/watcher.py": [],
    "adapters/_kit/marks.py": [],
}


@functools.cache
def nodes():
    """Return the source's calls and strings, each with its file."""
    files = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*.py")}
    return [
        (name, node)
        for name, path in files.items()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, (ast.Call, ast.Constant, ast.JoinedStr))
    ]


def text_of(node):
    """Return a string as the source has it, with a gap for each value that is put in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(text_of, node.values))
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return re.sub(r"(%[srdg])+", GAP, node.value)
    return GAP


def quotes():
    """Return the lines of the page's text blocks, and what its tables have in double quotes."""
    lines = [line for block in blocks(PAGE, "text") for line in block.splitlines()]
    rows = "\n".join(re.findall(r"^\|.*", read(PAGE), re.MULTILINE))
    return [re.sub(r"<[\w ]+>", GAP, quote) for quote in lines + re.findall(r'"(.+?)"', rows)]


def warnings():
    """Yield the file and the message of each call that warns."""
    for path, node in nodes():
        if isinstance(node, ast.Call) and node.args:
            name = ast.unparse(node.func)
            in_launcher = path.startswith(("_launch/", "cli/_run/"))
            if WARNS.fullmatch(name) or (in_launcher and LAUNCHER_WARNS.fullmatch(name)):
                takes_guard_first = name in ("warn_once", "cannot_guard")
                yield path, text_of(node.args[takes_guard_first])


def test_every_public_error_has_a_section():
    public = (getattr(hopguard, name) for name in hopguard.__all__)
    errors = {
        one.__name__ for one in public if isinstance(one, type) and issubclass(one, Exception)
    }
    assert "ToolBlocked" in errors
    assert errors - set(re.findall(r"^### `(\w+)`$", read(PAGE), re.MULTILINE)) == set()


def test_the_start_of_every_warning_is_quoted():
    starts = tuple(quote.rstrip(GAP + " ") for quote in quotes())
    assert all(starts), "an empty quote would match every warning"
    found = [(path, message) for path, message in warnings() if message != GAP]
    assert len(found) > 50, "the search no longer finds the calls that warn"
    assert [(path, message) for path, message in found if not message.startswith(starts)] == []


def test_warnings_that_are_built_elsewhere_are_quoted():
    assert {path for path, message in warnings() if message == GAP} == set(BUILT_ELSEWHERE)
    quoted = quotes()
    for starts in BUILT_ELSEWHERE.values():
        for start in starts:
            assert any(quote.startswith(start) for quote in quoted), start


def test_every_quoted_message_is_still_in_the_source():
    """A message may be put together from several strings, so each part is looked up alone."""
    source = "\n".join(text_of(node) for _, node in nodes())
    parts = (part.strip(" .:") for quote in quotes() for part in re.split(f"{GAP}|: ", quote))
    assert [part for part in parts if part not in source] == []
