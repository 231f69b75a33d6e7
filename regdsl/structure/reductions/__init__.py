"""The algorithms behind reductions, kernels and priors from unlabeled rows. They take arrays, never specs."""
