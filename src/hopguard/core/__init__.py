"""Records, the ledger and every check. No OpenTelemetry, no wrapt and no I/O."""
