"""Traces what the user's `f` does, so that it can be replayed, rewritten and compiled."""
