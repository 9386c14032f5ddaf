"""What a game is: players, losses, distributions and feasible sets."""
