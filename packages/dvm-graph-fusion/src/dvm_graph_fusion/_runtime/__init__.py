"""Running regions: the machines and their launch path."""
