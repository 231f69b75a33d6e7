"""Array helpers, errors, counters and termination reasons."""
