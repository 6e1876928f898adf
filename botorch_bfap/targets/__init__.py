"""What to learn about. Each target is a function of a region's belief."""
