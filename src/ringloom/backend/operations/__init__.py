"""The implementations of operations, one module for each dialect. Each lists its `IMPLEMENTATIONS`."""
