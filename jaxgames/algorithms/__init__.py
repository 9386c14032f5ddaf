"""Learning methods, and the parts that they share."""
