"""Stage 2: reads each random op, and plans its draw in one of the streams."""
