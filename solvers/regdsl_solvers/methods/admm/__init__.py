"""The alternating direction method of multipliers, for sums of terms on any operators."""
