"""The CPU target. Its machine is ``native/cpu_machine.cpp``."""
