"""Rewrites of ``scaled_dot_product_attention`` in Dynamo's graph, before it picks its kernel."""

from .rewrite import rewrite_attention

__all__ = ["rewrite_attention"]
