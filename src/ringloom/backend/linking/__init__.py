"""From a compilation to an executable."""
