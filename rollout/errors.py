"""What ends a run whose samples cannot be scored."""


class TooManyUnscored(RuntimeError):
    """The graders, the agent or the prompts are broken, so training would be a waste."""
