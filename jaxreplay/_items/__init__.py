"""Stores that choose which items they keep. They know nothing of envs or episodes."""
