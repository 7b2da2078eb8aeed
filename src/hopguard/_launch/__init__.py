"""Guarding a program that never imports hopguard. docs/run.md describes it for users."""
