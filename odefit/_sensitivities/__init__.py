"""Ways to differentiate a solve."""
