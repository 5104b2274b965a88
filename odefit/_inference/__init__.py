"""What a fit says about its parameters: standard errors, profiles, bands and the tolerance check."""
