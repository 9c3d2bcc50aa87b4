"""What holds a plan to the truth: its accuracy in simulation, and the guard that watches it as it runs."""
