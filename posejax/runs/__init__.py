"""Run folders, their checkpoints, and the estimator that is loaded from one."""
