"""The general passes and the lowerings: a module or a package for each family."""
