import sys

from .._npu_check.command import main

if __name__ == "__main__":
    sys.exit(main())
