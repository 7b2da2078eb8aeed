import shutil

from tests.pages import ROOT, blocks, run, run_page

APP = ROOT / "examples/rollout/app.py"


def test_the_walkthrough(tmp_path):
    shutil.copy(APP, tmp_path)
    run_page("docs/rollout.md", tmp_path)
    assert "```mermaid" in (tmp_path / "summary.md").read_text("utf-8")
    assert "import hopguard" not in APP.read_text("utf-8")


def test_the_readmes_four_commands(tmp_path):
    shutil.copy(APP, tmp_path)
    (commands,) = (block for block in blocks("README.md", "sh") if "hopguard run" in block)
    printed = run(["bash", "-ec", commands], tmp_path)
    assert "in 0 of 8 healthy requests" in printed
    assert printed.count("-> All done.") == 2 * 8
