import sys

from tests.frameworks.strands.driver import AgentsAsTools, driver
from tests.pages import ROOT, read, run, run_page

PAGE = "docs/frameworks/strands.md"


def test_the_example(tmp_path):
    example = ROOT / "examples/frameworks/strands_ping_pong.py"
    printed = run([sys.executable, str(example)], tmp_path)
    assert "Stopped after 9 model calls" in printed and "'triage' to 'billing'" in printed


def test_the_page(tmp_path):
    assert run_page(PAGE, tmp_path)
    for reason in (*driver.gaps.values(), *AgentsAsTools.gaps.values()):
        assert reason in " ".join(read(PAGE).split())
