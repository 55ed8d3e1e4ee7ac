"""The ways to play one task: a single graded reply, an environment class, or the user's agent."""
