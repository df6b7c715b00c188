"""What the platforms' commands need before they plan anything."""

import pytest


@pytest.mark.parametrize("command", ["container", "runpod"])
def test_a_platform_needs_a_model(cli, command):
    def dry_run(*flags, **variables):
        return cli(command, "--dry-run", "--json", *flags, FD_DP_API_KEY="key", **variables)

    assert dry_run().code == 2 and "no model is named; set" in dry_run().err
    assert "MODEL is not read" in dry_run(MODEL="org/name").err
    assert dry_run("--model", "HuggingFaceTB/SmolLM2-135M-Instruct").ranks
    assert dry_run(FD_DP_MODEL="org/name").ranks


def test_only_the_container_that_no_platform_guards_needs_a_key(cli):
    def dry_run(*words, **variables):
        return cli("container", *words, "--dry-run", "--json", MODEL_NAME="org/name", **variables)

    assert dry_run().code == 2 and "FD_DP_API_KEY" in dry_run().err
    assert dry_run(VLLM_API_KEY="key").ranks and dry_run(FD_DP_NO_AUTH="true").ranks
    assert dry_run("serve").ranks and dry_run(MODE="serverless").ranks
