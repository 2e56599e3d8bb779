"""Watches one real call: the Python that runs, what it can reach, and its ATen ops."""
