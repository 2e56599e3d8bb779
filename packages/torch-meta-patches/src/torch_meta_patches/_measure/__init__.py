"""Counts FLOPs, memory and communication."""
