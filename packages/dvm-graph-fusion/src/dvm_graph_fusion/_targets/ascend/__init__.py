"""The Ascend target: programs become calls to the DVM builder that ships in torch_npu."""
