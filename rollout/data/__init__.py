"""Rows from data files as people save them. `rollout.data.load` is the way in."""
