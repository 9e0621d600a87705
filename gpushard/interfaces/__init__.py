"""What inputs and workers offer each other."""
