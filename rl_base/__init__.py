"""What the trainer, the server and the rollouts share. Nothing here is public."""
