"""Rewards for single-turn replies: the built-in ones, and the user's under a time limit."""
