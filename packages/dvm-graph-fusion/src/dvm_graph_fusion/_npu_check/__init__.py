"""The ``dvm-npu-check`` command."""
