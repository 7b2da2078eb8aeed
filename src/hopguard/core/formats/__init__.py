"""One module for each provider's message format. Each reads messages, and writes copies."""
