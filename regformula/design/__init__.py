"""Formula and data to Schema, and Schema to Design."""
