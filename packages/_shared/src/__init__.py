"""Helpers that every package carries a private copy of.

Copies of different versions meet in one process, so they hold no common state. They recognise
each other's work by two attributes only, which must keep their meaning: ``_retired_patch``
(patching.py) and ``staged_passes`` (passes.py).
"""
