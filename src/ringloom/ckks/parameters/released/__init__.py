"""The frozen derivation of a chain from the arguments of `CkksConfig`."""
