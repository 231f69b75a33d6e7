"""The working-set solver for penalties that separate over coefficients or groups."""
