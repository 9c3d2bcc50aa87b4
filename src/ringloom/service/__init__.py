"""`ringloom serve`: a circuit behind HTTP, for many clients."""
