"""Term and feature-map types, the predictor and the record of a fit."""
