"""What a real device does and stock meta does not."""
