"""Captures a PyTorch model through `torch.export`, as a program of whole-tensor operations."""
