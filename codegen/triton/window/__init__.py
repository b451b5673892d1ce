"""The tile kernel of fixed pools, resizes and their gradients, with its planner."""
