"""Script entry point, equivalent to `posejax train`."""

import sys

from posejax.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
