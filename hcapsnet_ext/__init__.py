"""Dynamic routing for capsule networks."""
