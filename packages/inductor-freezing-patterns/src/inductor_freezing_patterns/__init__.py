"""Inference freezing for torch.compile that is correct and fast."""
