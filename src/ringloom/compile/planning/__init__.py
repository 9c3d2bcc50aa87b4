"""What the planning passes compute with: the level graph, placement, costs and simulation."""
