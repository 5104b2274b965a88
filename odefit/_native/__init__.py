"""The native engine: a model's graph and the whole step loop, compiled for the CPU."""
