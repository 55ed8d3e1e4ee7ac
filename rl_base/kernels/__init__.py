"""The operations that have a form of their own for each device."""
