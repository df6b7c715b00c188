"""A short run of benchmarks/faults.py."""

import shutil

import pytest

from benchmarks import faults
from tests.needs import needs


@pytest.mark.slow
@pytest.mark.parametrize("layout", faults.LAYOUTS)
def test_overlapping_faults_fail_no_request_and_leave_nothing_behind(layout):
    needs(layout != "external" or shutil.which("llama-server"), "needs llama-server")
    outcome = faults.run(layout, faults=6 if layout == "experts" else 12)
    impact = outcome.impact
    assert outcome.counts["overlapping"] and outcome.counts["moves"]
    assert (impact.failures, impact.tokens_lost, impact.tokens_repeated, outcome.leftovers) == ((), 0, 0, 0)
    assert layout == "external" or not impact.changed_texts
