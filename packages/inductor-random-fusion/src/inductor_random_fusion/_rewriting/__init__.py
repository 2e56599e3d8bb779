"""Stage 3: puts the planned draws in the graph."""
