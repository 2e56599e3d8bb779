"""What test_opinfo.py and test_rules.py need to know of the shape, pooling and resizing ops."""

OPINFO_NAMES = []
EXCEPTIONS = ()
BY_OP = {}
