"""The saved form of a circuit."""

FORMATS = ()
