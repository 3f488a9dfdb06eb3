"""How an op runs on the part of its arrays that each device holds."""
