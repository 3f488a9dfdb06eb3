"""Products with dense and quantised weights."""
