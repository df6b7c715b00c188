"""`python -m fastdeploy_dp.cli` is `fastdeploy-dp`."""

import sys

from fastdeploy_dp.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
