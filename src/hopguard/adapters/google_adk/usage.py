"""Reports one model call's responses, of which a stream may have several."""

from __future__ import annotations

from google.adk.models.llm_response import LlmResponse

from hopguard.adapters import AgentRun
from hopguard.adapters.google_adk.contents import text_of


class AdkModelCall:
    """One model call. A response's usage is the call's total so far, not that response's share."""

    def __init__(self, agent: AgentRun) -> None:
        self._agent = agent
        self._total = self._reported = 0
        self._has_answered = False

    def count(self, response: LlmResponse) -> None:
        """Take the usage from the provider's own response, which a callback may replace."""
        if usage := response.usage_metadata:
            parts = (usage.prompt_token_count or 0) + (usage.candidates_token_count or 0)
            self._total = max(self._total, usage.total_token_count or parts)

    def report(self, response: LlmResponse) -> None:
        """Take the text and the calls from the response as the app's callbacks have left it."""
        new = self._total - self._reported
        if response.partial and not (self._has_answered and new):
            return
        self._reported, self._has_answered = self._total, True
        text = "" if response.partial else text_of(response.content)
        calls = [call.name or "" for call in response.get_function_calls()]
        self._agent.after_model(text, calls, new if self._total else None)
