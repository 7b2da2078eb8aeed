"""A ledger as plain data, for envelopes and replies."""
