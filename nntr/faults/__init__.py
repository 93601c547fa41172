"""Mistakes that implementers make: the catalogue, diagnosis by replay, and the mutation score."""
