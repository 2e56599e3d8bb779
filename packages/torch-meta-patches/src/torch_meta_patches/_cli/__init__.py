"""The ``torch-meta`` command."""
