"""Turns a recorded graph into fused code, forward and backward."""
