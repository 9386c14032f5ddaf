"""What runs and sweeps return, and how it is saved."""
