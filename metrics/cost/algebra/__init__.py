"""From expressions and distributions, as users write them, to functions of arrays."""
