"""Minimisers over one flat tensor."""
