"""What Dynamo and Inductor need for graphs of meta tensors."""
