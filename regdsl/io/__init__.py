"""File readers, writers and the model archive."""
