"""After the compile: the constants, and how they follow the model's tensors."""
