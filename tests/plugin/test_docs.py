from tests.pages import run_page


def test_the_testing_page(tmp_path):
    assert "hopguard coverage" in run_page("docs/testing.md", tmp_path)
