"""Imports ONNX graphs, and the estimators that convert to those, as PyTorch functions that the rules then lower."""
