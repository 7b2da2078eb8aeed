"""The guard's last answer, said by a chat model so that every kind of stream carries it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig, RunnableLambda

from hopguard.adapters.langgraph.history import KEY


class LastAnswerModel(BaseChatModel):
    text: str

    @property
    def _llm_type(self) -> str:
        return "hopguard"

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=AIMessage(self.text))])

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        yield ChatGenerationChunk(message=AIMessageChunk(content=self.text, chunk_position="last"))


def node_saying(text: str) -> RunnableLambda[Any, dict[str, Any]]:
    model = LastAnswerModel(text=text, cache=False)

    def say(_: Any, config: RunnableConfig) -> dict[str, Any]:
        return {KEY: [model.invoke([], config)]}

    async def asay(_: Any, config: RunnableConfig) -> dict[str, Any]:
        return {KEY: [await model.ainvoke([], config)]}

    return RunnableLambda(say, asay)
