"""Ops that only torch_npu has."""
