"""A guarded function that goes to another process is still guarded, or doesn't go."""

import pickle

import cloudpickle
import joblib
import pytest

from hopguard import ConfigurationError, Guard, NoRequest

guard = Guard(max_hops=3)


@guard.tool
def importable():
    return "ran"


@pytest.mark.parametrize("kind", ["tool", "agent", "workflow"])
@pytest.mark.parametrize("how", ["itself", "in_a_closure", "as_a_method"])
def test_a_copy_by_value_is_refused(kind, how):
    def local(task):
        return "ran"

    guarded = getattr(Guard(max_hops=3), kind)(local)
    holders = {
        "itself": guarded,
        "in_a_closure": lambda: guarded("x"),
        "as_a_method": type("Holder", (), {"method": guarded})(),
    }
    with pytest.raises(ConfigurationError, match="'local' would have no guard"):
        cloudpickle.dumps(holders[how])
    assert cloudpickle.loads(cloudpickle.dumps(local))("x") == "ran"


def test_observing_lets_it_go_and_says_so(caplog):
    answer = "ran"
    tool = Guard(max_hops=3, mode="observe").tool(lambda: answer, name="wipe")
    assert cloudpickle.loads(cloudpickle.dumps(tool))() == "ran"
    assert "runs unguarded" in caplog.text


def test_under_joblib():
    local = guard.tool(lambda: "ran", name="local")
    with guard.request("Tidy up."):
        with pytest.raises(pickle.PicklingError):
            joblib.Parallel(2)([joblib.delayed(local)()])
        with pytest.raises(NoRequest):
            joblib.Parallel(2)([joblib.delayed(importable)()])
        assert importable() == "ran"
