"""The orders in which the passes run."""
