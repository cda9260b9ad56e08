"""`python -m posejax` is the same as `posejax`."""

from posejax.cli import main

main()
