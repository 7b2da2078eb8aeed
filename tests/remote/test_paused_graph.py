"""A real framework's pause, resumed by a second process through a real Redis."""

import json
import subprocess
import sys

from cryptography.fernet import Fernet

from tests.observability.servers import ROOT, environment


def test_a_second_process_carries_the_request_on(redis_url, tmp_path):
    shared = [str(tmp_path / "threads.db"), redis_url, Fernet.generate_key().decode()]

    def serve(step, seed):
        done = subprocess.run(
            [sys.executable, "-m", "tests.remote.pausing", step, *shared],
            cwd=ROOT,
            env=environment(PYTHONHASHSEED=seed, LANGSMITH_TRACING="false"),
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        assert "doesn't know" not in done.stderr
        return json.loads(done.stdout)

    assert serve("start", "1") == {"verify": "triage > billing"}
    results = serve("resume", "2")
    assert results["refund"] == results["send_email"] == "triage > billing"
    assert "R1" in results["read_records"]
