"""PraisonAI: ``hopguard.instrument(agent, guard)``.

Its public hooks are not enough. They belong to one agent and not to those it reaches, the model
hook fires once for a whole tool loop and not for a stream, and ``handoff_to`` passes no hook. So
methods are wrapped on its classes, once, and do nothing outside a guarded run.
"""

from hopguard.adapters.praisonai.spec import ADAPTER

__all__ = ["ADAPTER", "instrument"]

instrument = ADAPTER.instrument
