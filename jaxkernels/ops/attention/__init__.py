"""Dense and paged attention, and the store into a cache."""
