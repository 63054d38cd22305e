"""Detection heads, with their priors and box coders."""
