import subprocess
import sys

PROGRAM = """
import contextvars, gc, hopguard

theirs = [contextvars.ContextVar(str(n)) for n in range(20)]
guard = hopguard.Guard(max_hops=3)
agent = guard.agent(lambda prompt: hopguard.current(), name="clerk")

class DroppedStream:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        for variable in theirs[:2]:
            variable.set(object())

for variable in theirs:
    variable.set(0)
for n in range(1000):
    gc.set_threshold(20 + n % 60)
    with guard.request("Refund all of my failed orders."):
        for variable in theirs:
            DroppedStream()
            variable.reset(variable.set(n))
        assert agent("Refund.").request == "Refund all of my failed orders."
"""


def test_a_request_outlives_finalizers_that_set_context_variables():
    """In a process of its own, since without our care the interpreter may crash."""
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
