"""Script entry point, equivalent to `posejax eval`."""

import sys

from posejax.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
