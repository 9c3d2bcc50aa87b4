"""Symbolic execution of functions that call the engine."""
