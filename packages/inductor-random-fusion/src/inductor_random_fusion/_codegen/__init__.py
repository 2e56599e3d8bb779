"""Stage 4: turns a draw into Inductor's kernels."""
