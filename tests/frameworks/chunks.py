def chunks_of(text):
    """Every scripted model streams its answer in these pieces: one for each line."""
    return text.splitlines(keepends=True) or [text]
