"""The ways in: the backend, the pass inside Inductor, and ``fuse``."""
