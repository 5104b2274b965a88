"""The native engine: a recorded field and the whole step loop, compiled for the CPU."""
