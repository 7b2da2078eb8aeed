import ast
import inspect
import re

import pytest

import hopguard
from hopguard.core.options import AgentOptions
from hopguard.telemetry import _names
from tests.pages import ROOT, blocks, read, run, run_page

PAGES = sorted(
    str(page.relative_to(ROOT))
    for pattern in ("README.md", "docs/**/*.md", "collectors/**/*.md", "examples/**/*.md")
    for page in ROOT.glob(pattern)
)


@pytest.mark.parametrize(
    "page",
    ["docs/guide.md", "docs/endings.md", "docs/prompts.md", "docs/rules.md", "docs/adapters.md"],
)
def test_the_page_runs(page, tmp_path):
    assert run_page(page, tmp_path)


def test_the_glossary_shows_the_whole_drawing(tmp_path):
    (drawing,) = blocks("docs/glossary.md", "text")
    assert run_page("docs/glossary.md", tmp_path).split() == drawing.split()


def test_the_readme_example_runs(tmp_path):
    (code,), (_, expected) = blocks("README.md", "python"), blocks("README.md", "text")
    printed = run(["python", "-c", code], tmp_path)
    assert all(line in printed for line in expected.splitlines())


def test_the_readme_shows_what_the_demo_draws(tmp_path):
    drawing, _ = blocks("README.md", "text")
    printed = run(["python", "-m", "hopguard", "demo"], tmp_path)
    assert " ".join(drawing.split()) in " ".join(printed.split())


def test_the_readme_lists_every_page():
    table = read("README.md").split("\n## Manual\n")[1]
    pages = [page.name for page in ROOT.glob("docs/*.md")]
    assert [page for page in pages if f"](docs/{page})" not in table] == []


@pytest.mark.parametrize("page", PAGES)
def test_a_page_with_code_is_named_by_a_test(page):
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/*.py"))
    assert "```" not in read(page) or f'"{page}"' in tests


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_the_reference_has_every_name():
    members = [name for name in dir(hopguard.Guard) if not name.startswith("_")]
    options = list(inspect.signature(hopguard.Guard).parameters)
    telemetry = [
        value
        for value in vars(_names).values()
        if re.match(r"(hopguard|gen_ai)\.[a-z]", str(value))
    ]
    telemetry.remove(_names.__name__), telemetry.remove(_names.__package__)
    reference = read("docs/reference.md")
    names = [*hopguard.__all__, *members, *options, *telemetry]
    assert [name for name in names if not re.search(rf"`{name}[`(]", reference)] == []


def options_under(heading):
    """The first cell of each row of that section's table, less the rows that name a group."""
    section = read("docs/reference.md").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE))


def test_one_table_has_every_guard_option():
    assert options_under("Guard options") == sorted(inspect.signature(hopguard.Guard).parameters)


def test_one_table_has_every_agent_option():
    # Only the overloads of Guard.agent name its own options, and Python 3.10 doesn't keep those.
    own = {
        argument.arg
        for node in ast.walk(ast.parse(inspect.getsource(hopguard.Guard)))
        if isinstance(node, ast.FunctionDef) and node.name == "agent"
        for argument in node.args.kwonlyargs
    }
    assert options_under("Agent options") == sorted({*own, *AgentOptions.__annotations__})
