"""A pytest plugin. What the imports made is never garbage, so collections need not visit it."""

import gc


def pytest_collection_finish() -> None:
    gc.freeze()
