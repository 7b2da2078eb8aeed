"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, made_by

ADAPTER = Adapter(
    distribution="agent-framework-core",
    home=__package__,
    accepts=made_by("agent_framework", "agent_framework_orchestrations"),
    attach="._attach:instrument",
)
