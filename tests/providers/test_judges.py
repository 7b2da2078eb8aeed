"""A judge that accepts everything would prove nothing."""

import pytest
from botocore.exceptions import ParamValidationError
from mistral_common.exceptions import InvalidMessageStructureException

from tests.providers import judges
from tests.providers.conversations import Assistant, System, User
from tests.providers.rig import PROVIDERS

each_provider = pytest.mark.parametrize("provider", PROVIDERS.values(), ids=PROVIDERS)
ASK, CALL = User("Hello"), Assistant(1, calls=1, thinks=True)


@each_provider
@pytest.mark.parametrize("lost", [-1, -2], ids=["result", "call"])
def test_half_of_a_pair_is_refused(provider, lost):
    messages = provider.write([ASK, CALL])
    provider.judge(messages)
    del messages[lost]
    with pytest.raises(judges.Refused):
        provider.judge(messages)


@each_provider
def test_a_list_that_ends_on_the_assistant_is_refused(provider):
    with pytest.raises(judges.Refused):
        provider.judge(provider.write([ASK, Assistant(1, "Hi")]))


@each_provider
def test_another_providers_message_is_refused(provider):
    foreign = {"role": "user", "content": [{"type": "tool_use", "toolUse": {}}]}
    with pytest.raises((judges.Refused, ParamValidationError, ValueError)):
        provider.judge([*provider.write([ASK]), foreign])


def test_an_item_without_its_reasoning_is_refused():
    ask, _, *rest = PROVIDERS["responses"].write([ASK, CALL])
    with pytest.raises(judges.Refused, match="lacks its reasoning"):
        judges.openai_responses([ask, *rest])


def test_mistral_refuses_what_openai_takes():
    messages = PROVIDERS["chat"].write([ASK, Assistant(1, "Hi"), System("Be brief."), ASK])
    judges.openai_chat(messages)
    with pytest.raises(InvalidMessageStructureException):
        judges.mistral(messages)
