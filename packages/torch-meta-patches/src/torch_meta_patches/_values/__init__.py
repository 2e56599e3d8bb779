"""The values of meta tensors: known where they follow from the inputs, and else assumed."""
