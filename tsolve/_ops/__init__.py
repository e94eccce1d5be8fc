"""The public operations. Each file checks the arguments of one operation and holds its derivative rule."""
