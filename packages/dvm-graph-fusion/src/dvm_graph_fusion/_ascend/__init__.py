"""Keeps ``python -m dvm_graph_fusion._ascend.check`` working, which release 0.1.0 documented."""
