"""The CUDA target. Its machine is ``native/cuda_machine.cu``."""
