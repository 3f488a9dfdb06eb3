"""Mixtures of experts: the router, the layer, and the grouped product that it is made of."""
