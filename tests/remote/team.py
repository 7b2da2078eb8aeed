"""Agents that run the same in one process and in many. `reach` is how one calls another."""

import contextlib
from types import SimpleNamespace

import hopguard
from hopguard import Guard, Handoff, ToolBlocked, Violation

KEY = "aG9wZ3VhcmQgdGVzdCBrZXksIG5vdCBhIHNlY3JldCE="
OTHER_KEY = "YW5vdGhlciB0ZXN0IGtleSwgbm90IGEgc2VjcmV0ISE="
WORDS = '退款 ALL my orders 🙏\r\n\tkeep "this" \\ as it is \x00\u2028 \U0010ffff '
LONG_WORDS = "".join(f"{n} 行目 🙂\n" for n in range(12_000))
NO_ERASING = {"id": "C1", "forbids": "erase", "set_by": "user"}
assert len(LONG_WORDS.encode()) > 200_000


def make_guard(**options):
    return Guard(**{"name": "shop", "max_hops": 50, "keys": [KEY], **options})


def make_team(guard, reach=None):
    """With no ``reach``, every agent is in this process."""
    agents = {}
    reach = reach or (lambda name, task: agents[name](task))

    def agent(fn):
        agents[fn.__name__] = guard.agent(fn)

    @guard.tool
    def erase():
        return "erased"

    @guard.tool
    def look():
        return "seen"

    @guard.tool
    def read(page):
        return page

    @agent
    def reader(task):
        """The task's last line names the pages to read."""
        guard.count_model_call(tokens=10)
        return [read(page) for page in task.rsplit("\n", 1)[-1].split()]

    @agent
    def looker(task):
        return look()

    @agent
    def errand(task):
        return reach("wiper", "go")

    @agent
    def wordy(task):
        return Handoff(receiver="back", task="a long task " * 250)

    @agent
    def triage(task):
        return reach("billing", "yours")

    @agent
    def billing(task):
        return reach("triage", "not mine")

    @agent
    def busy(task):
        look()
        return reach("busy", "again")

    @agent
    def front(task):
        return Handoff(receiver="back", task="yours", context={"order": 7})

    @agent
    def back(task):
        return Handoff(receiver="front", task="not mine", context={"order": 8})

    @agent
    def witness(task):
        return {"prompt": task, **facts()}

    @agent
    def wiper(task):
        return erase()

    @agent
    def careful(task):
        with contextlib.suppress(ToolBlocked):
            return {"erased": erase(), **facts()}
        return {"erased": None, **facts()}

    @agent
    def careless(task):
        with contextlib.suppress(Violation):
            reach("billing", "yours")
        return "all is well"

    @agent
    def lost(task):
        return Handoff(receiver="nobody", reason=hopguard.current().request)

    @agent
    def broken(task):
        raise ZeroDivisionError

    return SimpleNamespace(**agents, agents=agents, erase=erase, look=look, read=read)


def facts():
    package = hopguard.current()
    return {
        "request": package.request,
        "earlier": list(package.earlier),
        "path": list(package.path),
        "context": package.context,
        "constraints": [constraint.id for constraint in package.constraints],
    }


def described(error):
    """All of a violation but its trace."""
    return type(error), str(error), {**vars(error), "trace_id": None}
