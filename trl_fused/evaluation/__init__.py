"""Scores preference rows with a model, and sums the scores up."""
