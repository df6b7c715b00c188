"""Makes `python -m fastdeploy_dp.cli` equivalent to the `fastdeploy-dp` command."""

import sys

from fastdeploy_dp.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
