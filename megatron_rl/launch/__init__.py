"""Checks a run, starts its processes and ends them."""
