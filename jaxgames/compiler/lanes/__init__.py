"""Many runs at once, with the runs on the last axes of every array."""
