"""What the adapter accepts, and where it attaches. This module doesn't import the framework."""

from hopguard.adapters import Adapter, made_by

ADAPTER = Adapter(
    distribution="pydantic-ai-slim",
    home=__package__,
    accepts=made_by("pydantic_ai"),
    attach="._attach:instrument",
)
