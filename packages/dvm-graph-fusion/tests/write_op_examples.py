"""What test_opinfo.py and test_rules.py need to know of the writing, list and bit ops."""

OPINFO_NAMES = []
EXCEPTIONS = ()
BY_OP = {}
