"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, made_by

ADAPTER = Adapter(
    distribution="google-adk",
    home=__package__,
    accepts=made_by("google.adk"),
    attach="._attach:instrument",
)
