"""``@guard.workflow(conversation_from=...)``."""

from types import SimpleNamespace

import pytest

from hopguard import ConfigurationError, Guard
from tests.guard.styles import finished
from tests.watching import TEXT


def plain(task, thread=None):
    pass


async def coroutine(task, thread=None):
    pass


def generator(task, thread=None):
    yield


@pytest.mark.parametrize("serve", [plain, coroutine, generator])
@pytest.mark.parametrize(
    ("path", "thread", "named"),
    [
        ("thread", "t-1", "t-1"),
        ("thread.id", SimpleNamespace(id=0), "0"),
        ("thread.id", {"id": "t-1"}, "t-1"),
        ("thread.id", None, None),
        ("thread.id", {"id": None}, None),
    ],
)
def test_the_conversation_is_named_on_the_span(telemetry, serve, path, thread, named):
    finished(telemetry.guard().workflow(serve, conversation_from=path)(TEXT, thread=thread))
    assert (
        telemetry.span("invoke_workflow agents").attributes.get("gen_ai.conversation.id") == named
    )


@pytest.mark.parametrize("path", ["chat.id", "", 7])
def test_a_path_that_names_no_parameter_is_refused_at_once(path):
    with pytest.raises(ConfigurationError, match="conversation_from"):
        Guard(max_hops=1).workflow(plain, conversation_from=path)
