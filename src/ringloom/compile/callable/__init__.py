"""`compile`: a function that specialises itself, and reuses its executables."""
