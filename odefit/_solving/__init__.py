"""`solve`: checks its arguments, chooses an engine and reports the outcome."""
