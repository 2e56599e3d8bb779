"""The freezing passes. ``pipeline`` has their order."""
