"""The general passes and the lowerings: one package for each family, one module for each pass."""
