"""The config, the compiled step, and the loop around it."""
