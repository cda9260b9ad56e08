"""Registration of a mesh to an RGB-D patch: search, refinement and verification. Functions take one example."""
