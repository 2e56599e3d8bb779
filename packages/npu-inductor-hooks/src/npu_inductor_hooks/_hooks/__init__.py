"""The single hooks, and the life cycle that they share."""
