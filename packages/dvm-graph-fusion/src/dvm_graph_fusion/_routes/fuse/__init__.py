"""``fuse``: the machines without Dynamo or Inductor."""
