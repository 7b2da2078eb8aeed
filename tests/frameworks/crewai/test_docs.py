import sys

from tests.frameworks.crewai.driver import driver
from tests.pages import ROOT, read, run, run_page

PAGE = "docs/frameworks/crewai.md"


def test_the_example(tmp_path):
    example = ROOT / "examples/frameworks/crewai_ping_pong.py"
    printed = run([sys.executable, str(example)], tmp_path)
    assert "REFUSED ping_pong" in printed and "'triage' to 'billing'" in printed


def test_the_page(tmp_path):
    assert run_page(PAGE, tmp_path)
    for reason in driver.gaps.values():
        assert reason in read(PAGE)


def test_the_flow_example(tmp_path):
    printed = run([sys.executable, str(ROOT / "examples/frameworks/crewai_flow.py")], tmp_path)
    assert "Stopped after 6 model calls: writer > critic > writer" in printed
