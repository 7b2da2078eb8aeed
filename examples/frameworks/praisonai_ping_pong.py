"""Two PraisonAI agents pass a request back and forth until hopguard stops them. Needs no key.

The scripted model needs LiteLLM: pip install "praisonaiagents[llm]"
"""

import logging
import os

os.environ["PRAISONAI_TELEMETRY_DISABLED"] = "true"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

from praisonaiagents import Agent, handoff
from praisonaiagents.model_harness import ScriptedModel

import hopguard

logging.disable(logging.ERROR)  # PraisonAI logs each hand-back that it refuses

to_billing = ScriptedModel([ScriptedModel.tool_call("transfer_to_billing")] * 50)
to_triage = ScriptedModel([ScriptedModel.tool_call("transfer_to_triage")] * 50)

billing = Agent(name="billing", instructions="Handle payments.", model=to_triage)
triage = Agent(name="triage", instructions="Route requests.", model=to_billing, handoffs=[billing])
billing.tools.append(handoff(triage).to_tool_function(billing))

hopguard.instrument(triage, hopguard.Guard(name="support", max_hops=5, max_repeats=2))

try:
    triage.start("Refund ALL my failed orders.")
except hopguard.PingPongDetected as error:
    calls = to_billing.request_count + to_triage.request_count
    print(f"{type(error).__name__} after {calls} model calls: {error}")
