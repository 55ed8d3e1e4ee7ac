"""What a run keeps: its folder, checkpoints, transcripts and export."""
