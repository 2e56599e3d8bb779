"""Quantised weights: what each format stores, and which weights a config asks it of."""
