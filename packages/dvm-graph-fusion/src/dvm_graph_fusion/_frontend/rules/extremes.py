"""Reductions that find a largest or a least element."""
