"""Where a matrix's entries are, and everything that follows from that alone."""
