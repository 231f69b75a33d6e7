"""Active learning: chooses which labels of which rows to query next."""
