"""Level-scheduled triangular solves."""
