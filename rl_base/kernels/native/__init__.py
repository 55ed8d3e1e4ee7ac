"""Compiles the C++ kernels and calls them, and holds the headers that all of them share."""
