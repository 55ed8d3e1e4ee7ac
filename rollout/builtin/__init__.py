"""Tasks that are generated, so they need no download."""
