"""From scored groups to new weights, on every rank."""
