"""Generation: the host's bookkeeping, and the compiled steps that it runs."""
