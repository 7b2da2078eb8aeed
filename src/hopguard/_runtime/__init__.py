"""What decorators and adapters share: the open request, its active agent and its gated calls."""
