"""Training on rows that Dask holds. Dask is optional, so this package is imported on demand."""
