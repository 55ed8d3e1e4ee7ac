"""One plan for each device's memory, phase by phase. The run follows it, and `--check` prints it."""
