"""The search for the best minimum: many starts, and multiple shooting."""
