"""The public functions: argument checks, and the primitives that they bind."""
