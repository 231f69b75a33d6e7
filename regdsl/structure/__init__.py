"""Structure learned from arrays: reductions, covariances and output codes.

All learned structure follows one contract. A learner reads only the training rows that it is given, so each fold
learns its own. It returns an immutable value and its entries of `Fit.structure`, and whatever prediction needs is a
`stored` record. Learners differ in when they run:

- before the solve, when the function is built: kernels, reductions and `semantic`;
- between solves, through `Term.refine`: `matrix_normal` and `shared`;
- after the solve, as the predictor's `Decoder`: output codes.
"""
