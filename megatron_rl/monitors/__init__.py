"""What shows a run: the console, W&B, TensorBoard and the report."""
