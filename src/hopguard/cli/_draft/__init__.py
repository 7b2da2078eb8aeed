"""Drafts a policy file from what healthy requests did."""
