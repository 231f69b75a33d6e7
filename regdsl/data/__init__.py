"""Validated rows, targets, folds, metrics and column scaling."""
