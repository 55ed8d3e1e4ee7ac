"""The trainer's attention, over a prefix tree."""
