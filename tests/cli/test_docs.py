from tests.pages import run_page


def test_the_commands_page(tmp_path):
    assert "REFUSED hop_limit" in run_page("docs/commands.md", tmp_path)
