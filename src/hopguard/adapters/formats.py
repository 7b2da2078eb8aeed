"""The message formats that an adapter can name, and the class from which to make another."""

from hopguard.core.formats.anthropic import ANTHROPIC
from hopguard.core.formats.base import ChatMessage, MessageFormat, Part, replaced
from hopguard.core.formats.bedrock import BEDROCK
from hopguard.core.formats.gemini import GEMINI, GeminiContents
from hopguard.core.formats.langchain import LANGCHAIN, LangChainMessages
from hopguard.core.formats.openai_chat import OPENAI_CHAT, OpenAIChat
from hopguard.core.formats.openai_responses import OPENAI_RESPONSES, OpenAIResponses

__all__ = [
    "ANTHROPIC",
    "BEDROCK",
    "GEMINI",
    "LANGCHAIN",
    "OPENAI_CHAT",
    "OPENAI_RESPONSES",
    "ChatMessage",
    "GeminiContents",
    "LangChainMessages",
    "MessageFormat",
    "OpenAIChat",
    "OpenAIResponses",
    "Part",
    "replaced",
]
