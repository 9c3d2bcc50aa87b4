"""Linear transforms, polynomials and bootstrapping, written once against `CkksEvaluator`."""
