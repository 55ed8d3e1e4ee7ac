"""All layers of a dense model's engine step in one call."""
