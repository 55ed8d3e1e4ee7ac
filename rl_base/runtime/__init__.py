"""Child processes, messages, errors and the user's code. It imports no torch."""
