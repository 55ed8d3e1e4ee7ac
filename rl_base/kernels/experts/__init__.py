"""The products and sums of a mixture of experts."""
