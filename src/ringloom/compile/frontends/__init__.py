"""From what a user wrote to a program: a PyTorch model, a function on slots, or calls of the engine."""
