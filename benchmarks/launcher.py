"""What `hopguard run` adds to the start of a Python process that imports no framework."""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from hopguard._launch.watcher import put_first

ROUNDS = 41
PYTHON = [sys.executable, "-c", "pass"]
RUN = [sys.executable, "-m", "hopguard", "run"]


def cpu_ms(command, variables=None):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run(command, env=variables, check=True, stderr=subprocess.DEVNULL)
    return 1000 * (used() - before)


def added(command, variables=None):
    return statistics.median(cpu_ms(command, variables) - cpu_ms(PYTHON) for _ in range(ROUNDS))


put_first(watched := dict(os.environ))
print(f"Each Python process under it: {added(PYTHON, watched):.1f} ms")
print(f"The launcher, once, with no policy: {added([*RUN, *PYTHON]):.0f} ms")
with tempfile.TemporaryDirectory() as folder:
    (policy := Path(folder, "policy.toml")).write_text("max_hops = 3")
    print(f"The launcher, once, with a policy: {added([*RUN, '--policy', policy, *PYTHON]):.0f} ms")
