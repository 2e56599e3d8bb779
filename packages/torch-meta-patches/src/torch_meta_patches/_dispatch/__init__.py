"""How patches are held, and how ops on meta reach them."""
