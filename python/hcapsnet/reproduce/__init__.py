"""The published experiments: what to train, and tables of our figures beside the published ones."""
