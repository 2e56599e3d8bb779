"""Eager PyTorch's exact random numbers, fused by torch.compile."""
