"""Packing: a layout for every tensor, and every linear map as rotations and diagonals."""
