"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, made_by

ADAPTER = Adapter(
    distribution="praisonaiagents",
    home=__package__,
    accepts=made_by("praisonaiagents"),
    attach="._attach:instrument",
)
