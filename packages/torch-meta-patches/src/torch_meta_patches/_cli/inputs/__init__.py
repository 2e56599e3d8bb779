"""Makes up the inputs of a step."""
