"""Run any PyTorch model on the meta device, with true dtypes, FLOPs and memory."""
