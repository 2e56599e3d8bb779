"""Runs and measures a step, and searches for the largest that fits."""
