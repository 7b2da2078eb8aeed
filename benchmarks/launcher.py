"""What `hopguard run` adds to the start of a Python process that imports no framework."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hopguard._launch.watcher import put_first

ROUNDS = 41
PYTHON = [sys.executable, "-c", "pass"]
RUN = [sys.executable, "-m", "hopguard", "run"]


def took_ms(command, variables=None):
    began = time.perf_counter()
    subprocess.run(command, env=variables, check=True, stderr=subprocess.DEVNULL)
    return 1000 * (time.perf_counter() - began)


def added(command, variables=None):
    """Compare the fastest of each, since a busy machine only ever slows a start down."""
    pairs = [(took_ms(command, variables), took_ms(PYTHON)) for _ in range(ROUNDS)]
    launched, plain = zip(*pairs, strict=True)
    return min(launched) - min(plain)


put_first(watched := dict(os.environ))
print(f"Each Python process under it: {added(PYTHON, watched):.1f} ms")
print(f"The launcher, once, with no policy: {added([*RUN, *PYTHON]):.0f} ms")
with tempfile.TemporaryDirectory() as folder:
    (policy := Path(folder, "policy.toml")).write_text("max_hops = 3")
    print(f"The launcher, once, with a policy: {added([*RUN, '--policy', policy, *PYTHON]):.0f} ms")
