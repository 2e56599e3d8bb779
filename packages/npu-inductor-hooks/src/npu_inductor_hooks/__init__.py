"""Reversible Inductor support for Ascend NPUs."""
