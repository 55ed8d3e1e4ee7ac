"""Rotary position embeddings, with the QK-norm that precedes them."""
