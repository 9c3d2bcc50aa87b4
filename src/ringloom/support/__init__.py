"""What every layer may use: errors, arrays, threads, memory, progress and text."""
