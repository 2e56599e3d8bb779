"""Programs: what a fused region computes, as plain data."""
