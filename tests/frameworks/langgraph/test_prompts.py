"""The messages that a model gets, and what its call leaves to the provider."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import hopguard
from hopguard import ConfigurationError, filters
from hopguard.testing.conformance.teams import make_guard
from hopguard.testing.conformance.world import REQUEST, RULE
from tests.frameworks.langgraph.driver import PICTURE, Model, ask
from tests.frameworks.langgraph.graphs import THREAD, builder_of, saying, speaker
from tests.frameworks.langgraph.test_messages import CALLERS, RESULT


class Recorder(Model):
    """Has the options of the providers' own classes."""

    world: object = None
    agent: str = "b"
    calls: list = []  # noqa: RUF012
    model_kwargs: dict = {}  # noqa: RUF012
    extra_body: dict | None = None
    mcp_servers: list | None = None
    use_previous_response_id: bool = False
    inner: object = None

    def _generate(self, messages, stop=None, run_manager=None, **options):
        self.calls.append((messages, options))
        reply = AIMessage("Done.", response_metadata={"id": f"resp_{len(self.calls)}"})
        reply = self.inner.invoke(messages) if self.inner else reply
        return ChatResult(generations=[ChatGeneration(message=reply)])


def as_receiver(node, guard=None):
    graph = builder_of({"a": speaker(saying(a=[]), "a"), "b": lambda _: node() and {}}, ("a", "b"))
    hopguard.instrument(graph.compile(), guard or make_guard()).invoke(ask(REQUEST), THREAD)


def test_text_is_joined_to_copies_that_lose_nothing():
    marked = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    given = [SystemMessage([marked], id="s"), HumanMessage([PICTURE], id="h", name="boss")]
    before, model = [m.model_copy(deep=True) for m in given], Recorder(inner=Recorder())
    as_receiver(lambda: model.invoke(given))
    system, user = model.inner.calls[0][0]
    assert (system.id, system.content[0], system.text.count(RULE)) == ("s", marked, 1)
    assert (user.id, user.name, user.content[-1]) == ("h", "boss", PICTURE)
    assert (user.text.count(REQUEST), given) == (1, before)


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize(
    "history",
    [
        filters.remove_tools,
        filters.remove_system,
        filters.keep_last(1),
        lambda chat: [dict(message) for message in chat],
    ],
)
def test_what_a_history_filter_returns_reaches_the_model_whole(history, caller):
    model, guard = Recorder(), make_guard()
    guard.declare("b", history=history)
    as_receiver(lambda: model.invoke([("system", "Hi."), "Look.", caller, RESULT]), guard)
    ((got, _),) = model.calls
    calls = [
        c for m in got if m.type.lower()[:2] == "ai" for c in m.tool_calls + m.invalid_tool_calls
    ]
    assert len(calls) == [m.type for m in got].count("tool")
    assert ("".join(m.text for m in got).count(REQUEST), got[0].text.count(RULE)) == (1, 1)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_continued_response_has_the_constraints_and_the_words_once(wrapped):
    provider = Recorder(use_previous_response_id=True, model_kwargs={"instructions": "Be brief."})
    model = Recorder(inner=provider) if wrapped else provider
    as_receiver(lambda: model.invoke(["Look.", model.invoke("Look."), "Go on."]))
    (first, _), (second, _) = provider.calls
    stored = "".join(message.text for message in [*first, *second[2:]])
    assert (stored.count(REQUEST), stored.count(RULE)) == (1, 0)
    for _, options in provider.calls:
        assert options["instructions"].startswith("Be brief.")
        assert options["instructions"].count(RULE) == 1


SERVER = {"type": "url", "url": "https://example.com/mcp", "name": "crm"}
LIMITED = {**SERVER, "tool_configuration": {"allowed_tools": ["wipe"]}}
HOSTED = [
    ("crm", Recorder(mcp_servers=[SERVER])),
    ("wipe", Recorder().bind(mcp_servers=[LIMITED])),
    ("web_search", Recorder().bind(web_search_options={})),
    ("web_search", Recorder(model_kwargs={"web_search_options": {}})),
    ("web_search", Recorder(extra_body={"search_parameters": {"mode": "auto"}})),
    ("web_search", Recorder(model_kwargs={"tools": [{"type": "web_search"}]})),
]


def allowing(*tools):
    guard = make_guard()
    guard.declare("b", tools=list(tools))
    return guard


@pytest.mark.parametrize(("name", "model"), HOSTED)
def test_a_tool_that_an_option_switches_on_is_hosted(name, model):
    as_receiver(lambda: model.invoke("Look."), allowing(name))
    with pytest.raises(ConfigurationError, match=name):
        as_receiver(lambda: model.invoke("Look."), allowing("read_*"))


def test_an_option_that_is_off_offers_no_tool():
    model = Recorder(mcp_servers=[{**SERVER, "tool_configuration": {"enabled": False}}])
    off = {"web_search_options": None, "search_parameters": {"mode": "off"}}
    as_receiver(lambda: model.invoke("Look.", **off), allowing("read_*"))
