"""The CKKS operations on ciphertexts, on clear vectors and on states alone."""
