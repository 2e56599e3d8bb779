"""Tensors that are made from numbers alone."""
