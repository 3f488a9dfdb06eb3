"""References of the ops in `ops/experts`."""
