"""Read by mypy, never run. An ignore that isn't needed fails too, so each one proves an error."""

from collections.abc import Iterator

from typing_extensions import assert_type

import hopguard

guard = hopguard.Guard(max_hops=3)


@guard.tool
def read(table: str) -> int:
    return len(table)


@guard.agent(name="billing", hands_to=[])
async def answer(task: str) -> str:
    return task


@guard.workflow(prompt="text")
def stream(text: str) -> Iterator[str]:
    yield text


class Desk:
    @guard.agent
    def triage(self, task: str) -> hopguard.Handoff:
        return hopguard.Handoff("billing")


async def main() -> None:
    async with guard.request("text", constraints=[hopguard.Constraint("C1"), {"id": "C2"}]) as view:
        assert_type(view.path, tuple[str, ...])
        assert_type(read("orders"), int)
        assert_type(await answer("task"), str)
        assert_type(next(stream("text")), str)
        assert_type(Desk().triage("task"), hopguard.Handoff)
        assert_type(hopguard.current(), hopguard.HandoffPackage | None)
        assert_type(hopguard.instrument(Desk(), guard), Desk)
    read(1)  # type: ignore[arg-type]
    guard.declare("billing", hand_to=[])  # type: ignore[call-arg]
    hopguard.Guard(max_hops=3, mode="watch")  # type: ignore[arg-type]
    hopguard.Gaurd(max_hops=3)  # type: ignore[attr-defined]
