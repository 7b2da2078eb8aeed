"""Assembling spans into chains, and drawing those in a terminal."""
