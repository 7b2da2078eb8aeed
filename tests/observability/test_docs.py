"""The code in docs/production.md and collectors/README.md."""

import shutil

from tests.observability import servers
from tests.pages import blocks, run, run_page


def test_the_production_page_runs(tmp_path):
    with servers.inbox() as (url, _):
        run_page("docs/production.md", tmp_path, {"OTEL_EXPORTER_OTLP_ENDPOINT": url})


def test_the_stack_runs_from_a_copy_of_the_folder(tmp_path):
    copy = tmp_path / "collectors"
    shutil.copytree(servers.COLLECTORS, copy, ignore=shutil.ignore_patterns(".state"))
    (block,) = blocks("collectors/README.md", "sh")
    try:
        assert run(["bash", "-ec", f"{block}echo $OTEL_TRACES_EXPORTER"], tmp_path) == "zipkin\n"
        assert "See you next time" in (copy / ".state/prometheus.log").read_text()
    finally:
        servers.script("stop", "--state", copy / ".state", check=True)
