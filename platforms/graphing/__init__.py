"""`graphed`: replays another project's function as a graph, on whichever platform holds its tensors."""
