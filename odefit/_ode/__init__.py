"""Methods, step control and error measures, written once for both engines."""
