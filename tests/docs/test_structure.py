"""The shape of the source, as docs/architecture.md describes it."""

import ast
import graphlib
import re
from collections import Counter
from importlib import import_module

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.pages import ROOT, read

SOURCE = ROOT / "src/hopguard"
NODES = [
    (str(path.relative_to(SOURCE)), node)
    for path in SOURCE.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text("utf-8")))
]
CLASSES = Counter(node.name.lstrip("_") for _, node in NODES if isinstance(node, ast.ClassDef))
FRAMEWORKS = sorted(pins.parent.name for pins in ROOT.glob("tests/frameworks/*/floor.txt"))


def test_no_module_imports_itself_by_any_way_round():
    """import-linter compares siblings, and so misses a circle through a package's __init__."""
    graph = grimp.build_graph("hopguard", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_no_two_classes_share_a_name():
    assert [name for name, count in CLASSES.items() if count > 1] == []


def test_only_the_ledger_writes_to_the_ledger():
    written = (
        (path, ast.unparse(node))
        for path, node in NODES
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load)
    )
    assert [(path, target) for path, target in written if re.search(r"ledger\.", target)] == []


def test_the_architecture_page_names_only_what_exists():
    page = read("docs/architecture.md")
    assert set(re.findall(r"`((?:[A-Z][a-z]+)+)[`.]", page)) <= set(CLASSES)
    assert all((SOURCE / path).exists() for path in re.findall(r"`(\w+/\w+\.py)`", page))


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_pins_the_extra_the_docs_and_the_adapter_agree_on_versions(name):
    adapter = import_module(f"hopguard.adapters.{name}").ADAPTER
    pin = rf"^{adapter.distribution}(?:\[.*\])?==(\S+)"
    floor, newest = (
        Version(re.search(pin, read(f"tests/frameworks/{name}/{release}.txt"), re.MULTILINE)[1])
        for release in ("floor", "newest")
    )
    extra = Requirement(
        re.search(rf'\["({adapter.distribution}>=[^"]+)"', read("pyproject.toml"))[1]
    )
    for allowed in (extra.specifier, SpecifierSet(adapter.tested)):
        assert floor in allowed and newest in allowed
        assert [Version(part.version) for part in allowed if part.operator == ">="] == [floor]
    assert f"| {floor} | {newest} |" in read("docs/frameworks.md")
