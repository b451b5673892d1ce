"""Graph passes that correct wrong results of stock Inductor. They belong to no family, and need no patch of torch."""
