"""Traces functions that are written in NumPy or pandas, by running them on imitations of their arguments."""
