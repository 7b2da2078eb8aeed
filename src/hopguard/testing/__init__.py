"""The pytest plugin: the `chains` and `faults` fixtures, and `--hopguard-coverage`.

pytest loads this module on every run, so it imports the rest only when a test or option asks.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hopguard.testing._chains import CapturedChain, Chains
    from hopguard.testing._faults import Faults

__all__ = ["CapturedChain", "Chains", "Faults"]

_HOMES = {"CapturedChain": "_chains", "Chains": "_chains", "Faults": "_faults"}
# Not pytest's stash, which is missing before version 7: loading must never break a test run.
_CHAINS: dict[pytest.Item, Chains] = {}
_FAULTS: dict[pytest.Item, Faults] = {}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


@pytest.fixture
def chains(request: pytest.FixtureRequest) -> Iterator[Chains]:
    """Every guarded request that this test makes, with assertions that draw it when they fail."""
    from hopguard.testing._chains import Chains

    with Chains() as captured:
        _CHAINS[request.node] = captured
        yield captured
    del _CHAINS[request.node]


@pytest.fixture
def faults(request: pytest.FixtureRequest) -> Iterator[Faults]:
    """Makes this test's agents misbehave: drop or soften a constraint, narrow, or bounce back."""
    from hopguard.testing._faults import Faults

    with Faults() as injected:
        _FAULTS[request.node] = injected
        yield injected
    del _FAULTS[request.node]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hopguard")
    group.addoption(
        "--hopguard-coverage",
        action="store_true",
        help="list the declared routes that no test took and the constraints that never fired",
    )
    group.addoption(
        "--hopguard-require-coverage",
        action="store_true",
        help="as --hopguard-coverage, and fail the run if anything is listed",
    )


def pytest_configure(config: pytest.Config) -> None:
    required = config.getoption("hopguard_require_coverage")
    if required or config.getoption("hopguard_coverage"):
        from hopguard.testing._coverage import CoveragePlugin

        config.pluginmanager.register(CoveragePlugin(config, required), "hopguard-coverage")


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Runs after a test that has passed, and fails it if one of its faults never happened."""
    __tracebackhide__ = True
    if item in _FAULTS:
        _FAULTS[item].assert_injected()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Shows a failed test's chains, unless the failure is an assertion that has drawn them."""
    report = (yield).get_result()
    if report.failed and report.when == "call" and item in _CHAINS:
        drawing = _CHAINS[item].draw()
        if drawing and drawing.splitlines()[0] not in report.longreprtext:
            report.sections.append(("hopguard chains", drawing))
