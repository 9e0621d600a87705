"""Results to one output: one module per output kind."""
