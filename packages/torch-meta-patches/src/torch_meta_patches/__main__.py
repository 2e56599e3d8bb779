"""``python -m torch_meta_patches`` is the ``torch-meta`` command."""

import sys

from ._cli.main import main

sys.exit(main())
