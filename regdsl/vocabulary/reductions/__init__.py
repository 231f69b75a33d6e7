"""The functions that learn a representation of the features: reductions, kernels and priors from unlabeled rows."""

from regdsl.vocabulary.reductions import features, kernels, unlabeled

__all__ = ["features", "kernels", "unlabeled"]
