"""Fused PyTorch kernels with no compile wait, on bytecode machines."""
