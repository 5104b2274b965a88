"""Records what a vector field does, so that it can be replayed, rewritten and compiled."""
