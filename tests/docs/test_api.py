"""The public API beside its snapshot. Run this module to rewrite the snapshot."""

import inspect
from importlib import import_module
from pathlib import Path

from hopguard.telemetry import _names
from tests.pages import run

HERE = Path(__file__).parent
MODULES = ["", ".adapters", ".adapters.formats", ".filters", ".telemetry", ".testing"]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def is_part(base):
    """Whether it is a private base of a kit class, whose members count as that class's own."""
    in_kit = base.__module__.startswith("hopguard.adapters._kit")
    return in_kit and base.__name__ not in import_module("hopguard.adapters").__all__


def describe(name, value):
    if inspect.isfunction(value):
        yield f"{name}{signature(value)}"
    elif not inspect.isclass(value):
        yield name
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("hopguard")]
        bases = [base.__name__ for base in value.__bases__ if not is_part(base)] or ["object"]
        yield f"class {name}({', '.join(bases)})"
        members = {*getattr(value, "model_fields", ()), *getattr(value, "__dataclass_fields__", ())}
        for part in (ours[0], *filter(is_part, ours)):
            members |= {m for m in vars(part) if not m.startswith(("_", "model_"))}
        if "__init__" in vars(value):
            yield f"{name}{signature(value.__init__)}"
        for member in sorted(members):
            found = getattr(value, member, None)
            found = getattr(found, "__func__", found)
            yield f"{name}.{member}{signature(found) if inspect.isfunction(found) else ''}"


def api():
    for suffix in MODULES:
        module = import_module(f"hopguard{suffix}")
        for name in sorted(module.__all__):
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from sorted(f"telemetry {v}" for name, v in vars(_names).items() if name.isupper())


def test_the_api_is_as_released():
    assert list(api()) == (HERE / "api.txt").read_text("utf-8").splitlines()


def test_decorators_keep_their_types(tmp_path):
    assert "Success" in run(["mypy", "--strict", str(HERE / "usage.py")], tmp_path)


if __name__ == "__main__":
    (HERE / "api.txt").write_text("\n".join(api()) + "\n", "utf-8")
