"""The test suite. Importing it sets the XLA flags."""

import os

# Compilation dominates the suite's duration, and optimization level 1 shortens it by 25%. Subprocesses inherit the
# flag, and produce the same weights only if this process also uses it, so it must be set before JAX is imported.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
