"""The graph being frozen, and what the passes read from it."""
