"""A scripted model. The SDK's own, in `agents.testing`, is newer than the oldest we support."""

import copy
import uuid

from agents import Model, ModelResponse, Usage
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputItemDoneEvent,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseTextDeltaEvent,
    ResponseUsage,
)

from hopguard.testing.conformance.world import TOKENS
from tests.frameworks.chunks import chunks_of


def assistant_message(text):
    return ResponseOutputMessage(
        id=uuid.uuid4().hex,
        type="message",
        role="assistant",
        status="completed",
        content=[ResponseOutputText(type="output_text", text=text, annotations=[])],
    )


def function_call(name, arguments):
    return ResponseFunctionToolCall(
        type="function_call", name=name, arguments=arguments, call_id=uuid.uuid4().hex
    )


class ScriptedModel(Model):
    """Answers each call with ``respond(instructions, input)``."""

    def __init__(self, respond):
        self.respond = respond

    @classmethod
    def of(cls, *outputs):
        remaining = iter(outputs)
        return cls(lambda *_: next(remaining))

    async def get_response(self, system_instructions, input, *_, **__):
        output = self.respond(system_instructions, copy.deepcopy(input))
        return ModelResponse(output, Usage(requests=1, total_tokens=TOKENS), None)

    async def stream_response(self, system_instructions, input, *_, **__):
        output = self.respond(system_instructions, copy.deepcopy(input))
        for n, item in enumerate(output):
            for chunk in chunks_of(item.content[0].text) if item.type == "message" else ():
                yield ResponseTextDeltaEvent(
                    type="response.output_text.delta",
                    delta=chunk,
                    item_id=item.id,
                    output_index=n,
                    content_index=0,
                    logprobs=[],
                    sequence_number=n,
                )
            yield ResponseOutputItemDoneEvent(
                type="response.output_item.done", item=item, output_index=n, sequence_number=n
            )
        usage = ResponseUsage.model_construct(
            input_tokens=TOKENS,
            output_tokens=0,
            total_tokens=TOKENS,
            input_tokens_details=Usage().input_tokens_details,
            output_tokens_details=Usage().output_tokens_details,
        )
        response = Response.model_construct(
            id=uuid.uuid4().hex, output=output, status="completed", usage=usage
        )
        yield ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=len(output)
        )
