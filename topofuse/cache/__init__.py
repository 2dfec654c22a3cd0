"""What frozen weights compute, kept so that it is computed once, and the workers that prepare the rest."""
