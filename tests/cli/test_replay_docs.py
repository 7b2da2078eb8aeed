import pytest

from tests.pages import run_page


@pytest.mark.parametrize("page", ["docs/drafting.md", "docs/replay.md"])
def test_the_page_runs(page, tmp_path):
    assert "healthy request" in run_page(page, tmp_path)
