"""What samples and ranges tell of a program: its agreement with the function, its bounds and its sensitivities."""
