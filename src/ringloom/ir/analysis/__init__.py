"""Analyses of a program. Each reads it and changes nothing; `dataflow` is the solver under them."""
