"""Read a drop's real samples, and split them once: those that tune a candidate never judge it."""
