"""Small numerics that several packages need."""
