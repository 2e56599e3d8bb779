import sys

from .._npu_check.check import main

if __name__ == "__main__":
    sys.exit(main())
