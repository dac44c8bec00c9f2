"""How a stored state finds its metric again."""
