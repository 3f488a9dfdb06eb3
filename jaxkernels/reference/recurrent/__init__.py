"""References of the ops in `ops/recurrent`."""
