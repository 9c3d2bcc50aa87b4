"""The operations on whole tensors. Each file has one's meaning, bounds, rows and recipe, and `table.py` lists them."""
