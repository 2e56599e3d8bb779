"""Regions inside ordinary Inductor, which ``enable()`` turns on."""
