"""The Slurm script and the Kubernetes manifest, as far as that goes without either system."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

from harness.deployment import wait_for

EXAMPLES = Path(__file__).parents[2] / "configs/cluster"


@pytest.fixture
def sbatch(tmp_path):
    """Runs the script for a job of three nodes. Its `srun` only notes what it is asked to run, and where."""
    for name, body in {
        "scontrol": "printf '%s\\n' gpu7 gpu8 gpu9",
        "srun": 'printf "%s\\n" "$FD_DP_CLUSTER_SECRET" "$@" >$$.draft; mv $$.draft $$.step',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "gpu[7-9]"}
    return lambda *flags, **env: subprocess.run(
        ["bash", EXAMPLES / "slurm.sbatch", *flags],
        cwd=tmp_path,
        env=job | env,
        capture_output=True,
        text=True,
    )


def test_the_slurm_script_gives_each_node_its_part_of_one_plan(sbatch, tmp_path, cli):
    assert "FD_DP_API_KEY" in sbatch().stderr
    assert sbatch("--dp", "6", "--model", "a folder", FD_DP_API_KEY="key").returncode == 0
    wait_for(lambda: len(list(tmp_path.glob("*.step"))) == 3)
    ranks, secrets = {}, set()
    for step in tmp_path.glob("*.step"):
        secret, *words = step.read_text().splitlines()
        flags = words[words.index("fastdeploy-dp") + 1 :]
        assert flags[flags.index("--head") + 1] == "gpu7:7000" and flags[-1] == "a folder"
        planned = cli(*flags, "--dry-run", "--json", FD_DP_CLUSTER_SECRET=secret, FD_DP_API_KEY="key").ranks
        (host,) = (word.partition("=")[2] for word in words if word.startswith("--nodelist="))
        ranks[host] = [rank["rank"] for rank in planned]
        secrets.add(secret)
    assert ranks == {"gpu7": [0, 1], "gpu8": [2, 3], "gpu9": [4, 5]}
    assert len(secrets) == 1 and "" not in secrets


@pytest.fixture
def manifest():
    api, nodes, pods = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    return api, nodes, pods, pods["spec"]["template"]["spec"]["containers"][0]


def test_the_pods_plan_all_ranks_on_the_gpus_that_they_ask_for(manifest, cli):
    *_, pods, container = manifest
    gpus, ranks = container["resources"]["limits"]["nvidia.com/gpu"], []
    for index in range(pods["spec"]["replicas"]):
        fields = {"metadata.labels['apps.kubernetes.io/pod-index']": str(index), "status.podIP": "10.77.0.1"}
        env = {
            item["name"]: fields[source["fieldRef"]["fieldPath"]] if "fieldRef" in source else "s" * 32
            for item in container["env"]
            if (source := item.get("valueFrom"))
        }
        visible = ",".join(map(str, range(gpus)))
        outcome = cli("serve", *container["args"], "--dry-run", "--json", CUDA_VISIBLE_DEVICES=visible, **env)
        assert "warning" not in outcome.err
        assert ",".join(device for rank in outcome.ranks for device in rank["devices"]) == visible
        ranks += [rank["rank"] for rank in outcome.ranks]
    assert ranks == list(range(16))


def test_the_manifests_names_ports_and_times_agree_with_its_flags(manifest):
    api, nodes, pods, container = manifest
    flags = dict(argument.removeprefix("--").partition("=")[::2] for argument in container["args"])
    ports = {port["name"]: str(port["containerPort"]) for port in container["ports"]}
    head = f"{pods['metadata']['name']}-0"
    assert pods["spec"]["serviceName"] == nodes["metadata"]["name"]
    assert flags["head"] == f"{head}.{nodes['metadata']['name']}:{nodes['spec']['ports'][0]['port']}"
    assert api["spec"]["selector"] == pods["spec"]["template"]["metadata"]["labels"] and "serve-api" in flags
    assert ports[api["spec"]["ports"][0]["targetPort"]] == flags["port"]
    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    assert [probe["path"] for probe in probes] == ["/live", "/live", "/health"]
    assert [ports[probe["port"]] for probe in probes] == [
        flags["probe-port"],
        flags["probe-port"],
        flags["port"],
    ]
    assert pods["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > int(flags["drain-timeout"])
