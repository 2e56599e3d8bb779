"""Stage 1: ties the pass into a compile, and keeps the random ops whole until it runs."""
