"""The shapes, the plain PyTorch forms and the plot of benchmarks/routing.py."""
