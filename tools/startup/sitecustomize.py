"""Python imports this at the start of each test process, and of the processes that it starts."""

import atexit
import gc

# At the default threshold, collecting takes a third of the time to import torch's compiler.
gc.set_threshold(200_000, 20, 100)
# The last collections would spend two seconds on torch's modules.
atexit.register(gc.freeze)
