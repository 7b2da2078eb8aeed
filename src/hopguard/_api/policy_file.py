"""Reading a guard's limits, constraints and agents from a TOML file."""

from __future__ import annotations

import difflib
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from hopguard.core.budget import Budget
from hopguard.core.errors import ConfigurationError, Mode
from hopguard.core.options import Layout, Spans, Verbatim
from hopguard.core.records import Constraint

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 10_000_000
_UNQUOTED = ("int_type", "float_type", "bool_type")
_ATTACHMENTS = "Whether the request's images and files are restored with its words."
_EarlierTurns = Annotated[
    Annotated[int, Field(ge=0)] | None,
    Field(description="How many of the user's earlier turns are restored."),
]


class _Declares(Protocol):
    def declare(self, name: str) -> None: ...


G = TypeVar("G", bound=_Declares)  # a Guard, which is the one that imports this module


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())


class AgentTable(_Table):
    """What one agent may do."""

    tools: list[str] | None = Field(None, description="The only tools that it may call.")
    hands_to: list[str] | None = Field(None, description="The only receivers that it may pick.")
    accepts: str | list[str] | None = Field(
        None, description="Who may hand to it: all, none, self, other or team:NAME."
    )
    team: str | None = None
    description: str | None = None
    verbatim: Verbatim | None = None
    earlier_turns: _EarlierTurns = None
    attachments: bool | None = Field(None, description=_ATTACHMENTS)


class BudgetTable(_Table):
    """What one whole request may spend."""

    tool_calls: Annotated[int, Field(ge=0)] | None = None
    model_calls: Annotated[int, Field(ge=0)] | None = None
    tokens: Annotated[int, Field(ge=0)] | None = None
    seconds: Annotated[float, Field(ge=0)] | None = None


class RunTable(_Table):
    """For `hopguard run` alone: what an app would otherwise pass to `instrument`."""

    prompt: str | list[str] = Field(
        default=[],
        description="The key of a LangGraph input that holds the user's words, or several.",
    )
    hosts: list[str] = Field(
        default=[], description="The services to which httpx carries a request."
    )
    require_envelope: bool = Field(
        default=False, description="Refuse a call or task that brings none."
    )
    max_age: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = Field(
        default=None, description="Seconds after which an envelope is refused."
    )


class PolicyFile(_Table):
    """A hopguard policy."""

    name: str = "agents"
    max_hops: Annotated[int, Field(ge=0)] | None = Field(
        None, description="How far control may travel along one branch."
    )
    max_total_hops: Annotated[int, Field(ge=0)] | None = Field(
        None, description="The hops of all branches of a request together."
    )
    max_repeats: Annotated[int, Field(ge=1)] | None = Field(
        None, description="How often a sender may say the very same thing to a receiver."
    )
    max_tool_repeats: Annotated[int, Field(ge=1)] | None = Field(
        None, description="How often an agent may make the identical call with no new one between."
    )
    repeatable: list[str] = Field([], description="Tools that poll, and so may be repeated.")
    budget: BudgetTable | None = None
    corrections: int = Field(
        0, ge=0, description="How many slips a model is told of, and may mend."
    )
    fallback_message: str | None = Field(None, description="The answer that ends a stopped loop.")
    inherit_tools: bool = Field(False, description="A delegate has only its callers' tools.")
    mode: Mode = "enforce"
    verbatim: Verbatim = "restore"
    earlier_turns: _EarlierTurns = None
    attachments: bool = Field(False, description=_ATTACHMENTS)
    layout: Layout = Field("separate", description="Where restored text goes, under decorators.")
    spans: Spans = Field("all", description="Use handoffs beside another tracer of agents.")
    require_request: bool = True
    propagate: bool = True
    approval_timeout: float = Field(300, gt=0, description="Seconds to wait for the approver.")
    fallback: str | None = Field(None, description="The agent that takes over at a hop limit.")
    constraints: list[Constraint] = []
    agents: dict[str, AgentTable] = {}
    run: RunTable | None = None


_TABLES: dict[object, type[BaseModel]] = {
    "agents": AgentTable,
    "budget": BudgetTable,
    "run": RunTable,
}


def load(cls: Callable[..., G], path: str | os.PathLike[str], overrides: dict[str, Any]) -> G:
    return load_with_run(cls, path, overrides)[0]


def load_with_run(
    cls: Callable[..., G], path: str | os.PathLike[str], overrides: dict[str, Any]
) -> tuple[G, RunTable]:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"a policy file may have at most {MAX_BYTES:,} bytes")
        text = Path(path).read_text(encoding="utf-8-sig")
        options = tomllib.loads(text)
        run = PolicyFile.model_validate(options).run or RunTable()
        return _build(cls, options, overrides), run
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text. Save it as UTF-8"
    except ValidationError as error:
        cause = "; ".join(map(_explain, error.errors()[:10]))
    except tomllib.TOMLDecodeError as error:
        cause = f"it is not valid TOML: {error}"
        if line := re.search(r"at line (\d+)", str(error)):
            # Escaped, so that a curly quote or a no-break space shows for what it is.
            cause += f": {text.split(chr(10))[int(line[1]) - 1][:200]!a}"
    except (ConfigurationError, ValueError, RecursionError) as error:
        cause = str(error)
    raise ConfigurationError(f"{os.fspath(path)}: {cause}")


def _build(cls: Callable[..., G], options: dict[str, Any], overrides: dict[str, Any]) -> G:
    options.pop("run", None)
    agents = options.pop("agents", {})
    if "budget" in options:
        options["budget"] = Budget(**options["budget"])
    options.update(overrides)
    if "max_hops" not in options:
        raise ConfigurationError("max_hops: set it above the first [table]")
    guard = cls(**options)
    for name, agent_options in agents.items():
        try:
            guard.declare(name, **agent_options)
        except ConfigurationError as error:
            raise ConfigurationError(f"agents.{name}: {error}") from None
    return guard


def _explain(problem: ErrorDetails) -> str:
    where = problem["loc"]
    key = "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p}" for p in where).lstrip(".")
    if where in (("constraints",), ("agents",)) and problem["type"] in ("list_type", "dict_type"):
        return f"{key}: write each as a table, [[constraints]] or [agents.NAME]"
    if where == ("budget",):
        return f"{key}: write it as a table, [budget], with {', '.join(BudgetTable.model_fields)}"
    if key in BudgetTable.model_fields:
        return f"{key}: unknown key (move it under [budget])"
    if where == ("run",):
        return f"{key}: write it as a table, [run], with {', '.join(RunTable.model_fields)}"
    if key in RunTable.model_fields:
        return f"{key}: unknown key (move it under [run])"
    if key in ("keys", "run.keys"):
        return f"{key}: keys never go in this file (set HOPGUARD_KEYS, or pass them in code)"
    if problem["type"] in _UNQUOTED and isinstance(problem["input"], str):
        return f"{key}: {problem['msg']}, with no quotes around it"
    if problem["type"] != "extra_forbidden":
        return f"{key}: {problem['msg']}"
    table: type[BaseModel] = PolicyFile
    if len(where) > 1:
        table = _TABLES.get(where[0], Constraint)
    if where[-1] in PolicyFile.model_fields:
        return f"{key}: unknown key (move it above the first [table])"
    if closest := difflib.get_close_matches(str(where[-1]), table.model_fields, n=1):
        return f"{key}: unknown key (did you mean {closest[0]}?)"
    return f"{key}: unknown key (the keys are {', '.join(table.model_fields)})"


if __name__ == "__main__":  # prints docs/policy.schema.json
    print(json.dumps(PolicyFile.model_json_schema(), indent=2))
