"""Products with dense and sparse operands, on values in the user's order."""
