"""What users call: the guard, its decorators, its loop and its policy file."""
