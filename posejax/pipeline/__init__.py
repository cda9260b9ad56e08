"""The inference pipeline: component protocols, their composition, and the estimator that runs it."""
