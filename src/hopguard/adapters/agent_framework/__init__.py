"""Microsoft Agent Framework: ``workflow = hopguard.instrument(workflow, guard)``.

Middleware would have to be put on each agent, and a workflow doesn't show them all: managers,
agents used as tools and those that an executor calls. So the framework's classes are wrapped,
and the wrappers do nothing outside a guarded run.
"""

from hopguard.adapters.agent_framework.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
