"""What a condition sees where pydantic fills in, converts, drops or chooses."""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, RootModel, create_model, validate_call

from hopguard import Constraint, Guard, ToolBlocked
from hopguard.adapters import Run
from hopguard.core.schemas import validated
from tests.rules.test_annotations import runs, taking
from tests.watching import TEXT

ID = "0b0a7a3c-6f1e-4d0c-9a51-3d2f6e8b7c11"


class Archive(BaseModel):
    kind: Literal["archive"]
    permanent: bool = False
    dry_run: bool = False


class Purge(BaseModel):
    kind: Literal["purge"]
    permanent: bool = True


class Hide(BaseModel):
    name: str
    permanent: bool = False


class Drop(BaseModel):
    name: str
    permanent: bool = True


@dataclass
class Wipe:
    permanent: bool = True


def refusal(kind, when, value, mark=dict, approver=None, **more):
    fields = {name: (type(item), ...) for name, item in more.items()}
    schema = mark(create_model("Arguments", x=(kind, ...), **fields).model_json_schema())
    rule = Constraint("C1", "tool", when=when, unless_approved=bool(approver))
    run = Run(Guard(max_hops=0, constraints=[rule], approver=approver), TEXT)
    try:
        run.call(
            lambda: run.start_agent("a").call_tool("tool", {"x": value, **more}, schema=schema)
        )
    except ToolBlocked as error:
        return str(error)
    return ""


def test_a_tag_picks_the_member_whose_defaults_are_read():
    assert not refusal(Archive | Purge, "args.x.permanent", {"kind": "archive"})
    assert "forbids it" in refusal(Archive | Purge, "args.x.permanent", {"kind": "purge"})


def test_an_unclear_member_blocks_only_the_conditions_that_depend_on_it():
    when = "has(args.x.permanent) && args.x.permanent"
    assert "leaves open" in refusal(Hide | Drop, when, {"name": "a"})
    assert not refusal(Hide | Drop, when, {"name": "a", "permanent": False})
    assert not refusal(Hide | Drop, "args.x.name == 'b'", {"name": "a"})


def test_too_many_readings_block_unless_the_argument_is_not_read():
    many = [{"name": "a"}] * 40
    assert "leaves open" in refusal(list[Hide | Drop], "size(args.x) > 50", many)
    assert not refusal(list[Hide | Drop], "args.y > 1", many, y=1)


def test_a_field_that_the_tool_never_gets_does_not_clear_a_call():
    when = "!(has(args.x.dry_run) && args.x.dry_run)"
    assert not refusal(Archive | Purge, when, {"kind": "archive", "dry_run": True})
    assert refusal(Archive | Purge, when, {"kind": "purge", "dry_run": True})


def test_an_approver_sees_what_was_sent_and_no_doubtful_default():
    seen = []
    sent = [{"name": "a", "note": "b"}]
    assert refusal(list[Hide | Drop], "true", sent, approver=lambda call: seen.append(call.args))
    assert seen == [{"x": sent}] and type(seen[0]) is dict


def test_a_model_that_is_already_built_is_taken_as_it_is():
    aliased = create_model("Aliased", total=(int, Field(0, alias="sum")))
    assert not refusal(aliased, "args.x.total != 5", aliased(sum=5))


@pytest.mark.parametrize(
    ("kind", "value", "when"),
    [
        (uuid.UUID, ID.upper(), f"args.x == '{ID}'"),
        (Decimal, "150", "args.x == 150"),
        (set[int], [1, 1], "size(args.x) == 1"),
    ],
)
def test_another_spelling_of_a_forbidden_value_is_blocked(kind, value, when):
    assert refusal(kind, when, value)


def test_a_number_in_quotes_runs_only_where_it_is_known_to_be_converted():
    assert "wrong type" in refusal(int, "args.x > 100", "50")
    assert not refusal(int, "args.x > 100", "50", validated)
    assert refusal(int, "args.x > 100", "150", validated)
    assert refusal(float, "args.x > 100", "nan", validated)


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("spell", [int, float])
@pytest.mark.parametrize("when", ["args.x > 100", "args.x * 2 > 200", "args.x * 1.5 > 150.0"])
def test_50_and_50_point_0_are_one_number(kind, spell, when):
    assert runs(when, taking(kind), spell(50)) and not refusal(kind, when, spell(50))
    assert not runs(when, taking(kind), spell(150)) and refusal(kind, when, spell(150))


@pytest.mark.parametrize(
    ("kind", "value", "when"),
    [
        (Wipe, {}, "has(args.x.permanent)"),
        (tuple[Wipe], [{}], "has(args.x[0].permanent)"),
        (RootModel[list[Wipe]], [{}], "has(args.x[0].permanent)"),
    ],
)
def test_defaults_are_seen_in_any_container(kind, value, when):
    assert not runs(when, taking(kind), value)
    assert runs(f"!{when}", taking(kind), value)


def test_under_validate_call_a_condition_sees_what_pydantic_passes():
    @validate_call
    def tool(
        user: Annotated[str, AfterValidator(str.lower)],
        ids: Iterable[int],
        amount: int = Field(50, alias="sum"),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        pass

    when = "args == {'user': 'root', 'ids': [1], 'amount': 50, 'tags': []}"
    assert not runs(when, tool, "ROOT", ["1"])
    assert runs(when, tool, "ROOT", ["1"], sum="51")
    assert not runs("false", tool, "ROOT", ["one"])


def test_a_fresh_default_does_not_undo_an_approval_and_a_stream_is_not_read():
    rule = Constraint("C1", "tool", when="args.n > 1", unless_approved=True)
    guard = Guard(max_hops=0, constraints=[rule], approver=lambda call: True)

    @guard.tool
    @validate_call
    def tool(n: int, rows: Iterable[int], key: uuid.UUID = Field(default_factory=uuid.uuid4)):  # noqa: B008
        return list(rows)

    with guard.request(TEXT):
        assert tool(2, [1]) == tool(2, (row for row in [1])) == [1]
