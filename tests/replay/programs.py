"""Random apps and random policies. An app does the same under any guard, until it is refused."""

import asyncio
import json
from contextlib import suppress
from importlib.util import find_spec

from hopguard import Handoff, ToolBlocked, Violation
from hopguard.adapters import Run
from tests.watching import TEXT

AGENTS, TOOLS = "abc", ("look", "poll", "pay")
CONDITIONS = ["hop > 1", "agent == 'b'", "'c' in path", "!('look' in ran)", "'poll' in started"]


def a_policy(chance, agents=AGENTS, tools=TOOLS):
    def maybe(share, **choices):
        picked = {key: chance.choice(values) for key, values in choices.items()}
        return [f"{k} = {json.dumps(v)}" for k, v in picked.items() if chance.random() < share]

    def some(names):
        return [[name for name in names if chance.random() < 0.75]]

    lines = [f"max_hops = {chance.choice([1, 2, 3, 5, 50, 50, 50, 50])}"]
    lines += maybe(0.15, max_total_hops=range(10))
    lines += maybe(0.5, max_repeats=[1, 1, 2], max_tool_repeats=[1, 1, 2])
    lines += maybe(0.3, repeatable=[[tools[1]]], corrections=[1, 2], inherit_tools=[True])
    lines += ["[budget]", *maybe(0.1, tool_calls=range(9), model_calls=range(9))]
    lines += maybe(0.1, tokens=range(0, 900, 50))
    for name in agents:
        lines += [f"[agents.{name}]", *maybe(0.15, tools=some(tools), hands_to=some(agents))]
        lines += maybe(0.04, accepts=["none", "other", "team:x"]) + maybe(0.5, team=["x"])
    for number in range(chance.choice([0, 0, 1, 2])):
        lines += ["[[constraints]]", f'id = "C{number}"', *maybe(1, forbids=[*tools, "p*"])]
        lines += maybe(0.3, mode=["observe"])
        lines += maybe(0.7 if find_spec("cel_expr_python") else 0, when=CONDITIONS)
    return "\n".join(lines)


def a_chain(chance, depth=0, agents=AGENTS, tools=TOOLS):
    """Agents that hand to one another: name, what it is told, if that is fixed, and work."""
    length = chance.randint(1, 6 if depth == 0 else 2)
    return [
        (chance.choice(agents), chance.choice("xxy"), chance.random() < 0.15, work)
        for work in (_work(chance, depth, agents, tools) for _ in range(length))
    ]


def _work(chance, depth, agents, tools):
    def call():
        return "tool", chance.choice(tools), chance.choice([0, 0, 0, 1]), chance.random() < 0.1

    work = []
    for _ in range(chance.choice([0, 0, 1, 2, 4])):
        kind = chance.choice(["tool"] * 4 + ["model", "together", "slip", "delegate", "wrapped"])
        if kind == "model":
            work.append((kind, chance.choice([50, 100])))
        elif kind == "together":
            work.append((kind, [call() for _ in range(chance.randint(2, 3))]))
        elif kind in ("delegate", "wrapped") and depth < 2:
            chains = [
                a_chain(chance, depth + 1, agents, tools) for _ in range(chance.randint(1, 2))
            ]
            work += [(kind, chains)] * chance.randint(1, 2)
        else:
            work += [call() if kind != "slip" else (kind,)] * chance.choice([1, 1, 2, 3])
    return work


def run_decorated(guard, chain, agents=AGENTS, tools=TOOLS):
    """As async functions under decorators, with delegates and tools side by side in tasks."""
    scripts = {}  # by what an agent is told, since its arguments count as what was said to it

    async def tool_body(number, fails):
        await asyncio.sleep(0)
        if fails:
            raise ValueError

    async def agent_body(task):
        work, handoff = scripts.pop(asyncio.current_task())
        for kind, *rest in work:
            if kind == "tool":
                await call(*rest)
            elif kind == "model":
                guard.count_model_call(*rest)
            elif kind == "together":
                await asyncio.gather(*(call(*one[1:]) for one in rest[0]))
            elif kind == "delegate" and len(rest[0]) > 1:
                await asyncio.gather(*map(follow, rest[0]))
            elif kind == "delegate":
                await follow(rest[0][0])
            elif kind == "wrapped":
                scripts["wrapped", asyncio.current_task()] = rest[0][0]
                with suppress(ToolBlocked):
                    await ask()
        return handoff

    async def call(name, number, fails):
        with suppress(ToolBlocked, ValueError):
            await gated[name](number, fails)

    @guard.tool
    async def ask():
        await follow(scripts.pop(("wrapped", asyncio.current_task())))

    async def follow(chain):
        for (name, said, _, work), after in zip(chain, [*chain[1:], None], strict=True):
            scripts[asyncio.current_task()] = work, after and Handoff(after[0], task=after[1])
            await guarded[name](said)

    async def serve():
        async with guard.request(TEXT):
            await follow(chain)

    gated = {name: guard.tool(tool_body, name=name) for name in tools}
    guarded = {name: guard.agent(agent_body, name=name) for name in agents}
    with suppress(Violation):
        asyncio.run(serve())


def run_adapted(guard, chain):
    """As a framework's adapter reports it."""

    def ask_model(agent, calls, tokens=100):
        agent.read([{"role": "user", "content": TEXT}])
        agent.after_model("", [call[1] for call in calls], tokens)
        running = []
        for _, name, number, fails in reversed(calls):  # they race to the gate
            with suppress(ToolBlocked):
                running.append(agent.call_tool(name, {"number": number}))
                running[-1].failed = fails
        for tool in running:
            tool.end()

    def do(agent, kind, *rest):
        if kind == "tool":
            ask_model(agent, [(kind, *rest)])
        elif kind == "together":
            ask_model(agent, *rest)
        elif kind == "model":
            ask_model(agent, [], *rest)
        elif kind == "slip":
            ask_model(agent, [])
            agent.failed_call("made_up", {}, receivers=())
        elif kind == "delegate":
            for one in rest[0]:
                follow(one, agent)
        else:
            with suppress(ToolBlocked), agent.call_tool("ask", {}) as tool:
                follow(rest[0][0], tool)

    def follow(chain, under=None):
        agent = None
        for name, said, fixed, work in chain:
            if agent is not None and not fixed:
                agent.hand_off(name, reachable=AGENTS, task=said, picked=True)
            agent = run.start_agent(name, after=agent, under=under, fixed=fixed, said=said)
            for step in work:
                do(agent, *step)
        agent.end()

    run = Run(guard, TEXT)
    with suppress(Violation):
        run.call(follow, chain)
