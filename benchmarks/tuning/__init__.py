"""The workloads and contenders of the race between cross-validated fits."""
