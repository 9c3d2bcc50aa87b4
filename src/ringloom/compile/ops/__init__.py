"""The operations on whole tensors, one to a file."""
