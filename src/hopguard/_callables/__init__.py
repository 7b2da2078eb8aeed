"""Reading, wrapping and stepping Python callables. It knows nothing of requests."""
