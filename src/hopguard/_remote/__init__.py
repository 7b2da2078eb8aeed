"""Sealing a request, and continuing it in another process."""
