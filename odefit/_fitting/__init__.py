"""From the user's loss and parameters to a flat objective, through an optimizer, to a result."""
