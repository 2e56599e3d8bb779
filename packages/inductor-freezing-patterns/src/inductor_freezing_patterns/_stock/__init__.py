"""Keeps Inductor's own patterns from running where they would change the result."""
