"""What ends a run whose samples cannot be scored."""

from rl_base.runtime.errors import RunFailed


class TooManyUnscored(RunFailed):
    """The graders, the agent or the prompts are broken, so training would be a waste."""
