"""Runs recorded requests through the ledger, under a policy that they never ran under."""
