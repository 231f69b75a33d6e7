"""Judges specs by resampling: nested cross-validation, learning curves and stability selection."""
