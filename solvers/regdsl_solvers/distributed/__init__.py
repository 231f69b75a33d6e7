"""Problems whose rows are in blocks on workers. Only sums over rows reach the client, which runs the usual solvers."""
