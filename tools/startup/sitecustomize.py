"""Python imports this at the start of each test process, and of the processes that it starts."""

import gc

# Importing torch's compiler makes a million objects. At the default, collecting takes a third of it.
gc.set_threshold(200_000, 20, 100)
