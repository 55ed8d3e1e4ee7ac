"""The model families, and their files."""
