"""The ways to run a program, each behind the interface of `interface.Backend`."""
