"""Secret, public and evaluation keys, and what encrypts and decrypts with them."""
