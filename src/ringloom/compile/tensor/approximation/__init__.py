"""From functions to polynomials."""
