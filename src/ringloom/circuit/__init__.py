"""Circuits: a function built for encrypted inputs, with its client and its server.

This file imports nothing, so that a client never loads the compiler.
"""
