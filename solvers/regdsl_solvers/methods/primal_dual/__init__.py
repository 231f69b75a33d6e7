"""The restarted primal-dual hybrid gradient method, for norms of differences on large graphs."""
