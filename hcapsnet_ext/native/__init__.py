"""The compiled kernels, from loading them to their autograd formulas. Nothing here is public."""
