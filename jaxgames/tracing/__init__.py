"""Functions as data: traced programs that can be compared, cut up and cached."""
