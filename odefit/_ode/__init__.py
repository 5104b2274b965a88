"""The problem that the engines take, and all that a step does, written once for both."""
