"""From an FX graph to regions and their programs."""
