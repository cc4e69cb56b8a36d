"""Keeps XLA from copying the store, and finds copies in compiled programs."""
