"""Stage 5: what a compiled graph calls."""
