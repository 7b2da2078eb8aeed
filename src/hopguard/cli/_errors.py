class CommandError(Exception):
    """Bad input or an unreachable server: printed as one line, with exit status 2."""
