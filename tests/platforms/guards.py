"""The surroundings in which the tests of RunPod, SageMaker and the image run."""

import os
from contextlib import contextmanager
from unittest import mock

from tests.loopback_only import loopback_only

# A container's usual variables, which a developer's shell may have set for other reasons.
_PLAIN = ("HOST", "PORT", "MODE", "MODEL_NAME", "MODEL_ID", "HF_MODEL_ID")


@contextmanager
def guarded():
    """Until it ends, all that this thread starts has the guards' network and environment."""
    with loopback_only() as env:
        kept = {name: value for name, value in env.items() if name not in _PLAIN}
        with mock.patch.dict(os.environ, {**kept, "CUDA_VISIBLE_DEVICES": ""}, clear=True):
            yield
