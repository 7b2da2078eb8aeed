"""Two agents in a Strands Swarm pass a refund back and forth until the guard stops them.

It needs no key.
"""

import json
import logging
import os

from strands import Agent
from strands.models import Model
from strands.multiagent import Swarm

import hopguard

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
logging.getLogger("strands").setLevel(logging.CRITICAL)  # it logs a traceback for a stopped node
calls = []


class AlwaysHandsOff(Model):
    def __init__(self, receiver):
        self.receiver = receiver

    async def stream(self, messages, *args, **kwargs):
        calls.append(messages)
        yield {"messageStart": {"role": "assistant"}}
        if is_new := len(messages) == 1:
            use = {"name": "handoff_to_agent", "toolUseId": f"call{len(calls)}"}
            arguments = json.dumps({"agent_name": self.receiver, "message": "Not mine."})
            yield {"contentBlockStart": {"start": {"toolUse": use}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": arguments}}}}
        else:
            yield {"contentBlockDelta": {"delta": {"text": "I have passed it on."}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if is_new else "end_turn"}}

    def get_config(self):
        return {}

    def update_config(self, **config): ...

    def structured_output(self, *args, **kwargs): ...


triage = Agent(AlwaysHandsOff("billing"), name="triage", callback_handler=None)
billing = Agent(AlwaysHandsOff("triage"), name="billing", callback_handler=None)
guard = hopguard.Guard(name="support", max_hops=8, max_repeats=2)
swarm = hopguard.instrument(Swarm([triage, billing]), guard)

try:
    swarm("Refund ALL my failed orders.")
except hopguard.PingPongDetected as error:
    print(f"Stopped after {len(calls)} model calls. {error}")
