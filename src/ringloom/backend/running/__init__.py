"""What running a program needs, and the interpreter."""
