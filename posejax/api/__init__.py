"""The Python API: one function per command. The functions log through `logging`, and never print or exit."""
