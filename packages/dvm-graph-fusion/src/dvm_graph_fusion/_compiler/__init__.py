"""From a program to kernels, and from a kernel and real shapes to bytecode."""
