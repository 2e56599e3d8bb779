"""Losses, and their backwards."""
