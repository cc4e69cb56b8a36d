"""Looking at what XLA makes of a program, for accelerators that need not be present."""
