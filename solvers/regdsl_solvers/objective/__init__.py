"""The parts of an objective: losses, the empirical risk and atoms."""
