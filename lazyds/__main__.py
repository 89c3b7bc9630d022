"""`python -m lazyds` is the `lazyds` command."""

import sys

from lazyds.cli import main

if __name__ == "__main__":
    sys.exit(main())
