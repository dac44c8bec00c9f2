"""From what a caller passes to checked cells: shapes, masks, weights, tasks and groups."""
