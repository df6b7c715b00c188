import pytest

from harness.deployment import free_port, wait_for
from tests.external.doubles import vllm_program
from tests.external.engines import GPUS, seen

LOAD = "/v1/load_lora_adapter"


@pytest.mark.slow
def test_an_expert_parallel_group_and_its_adapter_come_back_with_the_head(launch, tmp_path):
    flags = ["--engine", "vllm", "--engine-bin", vllm_program(tmp_path), "--enable-expert-parallel"]
    flags += ["--dp", 2, "--nnodes", 2, "--head", f"127.0.0.2:{free_port()}", "--device", "auto"]
    flags += ["--routing", "round-robin"]  # the double takes a head at 127.0.0.1 for its own node
    engine = ["--enable-lora", "--data-parallel-rpc-port", free_port()]
    worker = launch(*flags, "--node-rank", 1, "--", *engine, env=GPUS, wait=False)
    head = launch(*flags, "--", *engine, env=GPUS)

    def ranks_with_the_adapter():
        answers = [head.complete(model="poet") for _ in range(2)]
        return {answer.headers["x-dp-rank"] for answer in answers if answer.ok}

    assert head.post(LOAD, {"lora_name": "poet", "lora_path": str(tmp_path)}).ok
    assert ranks_with_the_adapter() == {"0", "1"}
    assert head.command("restart", 1, "--force").stdout == "restarted ranks 0-1\n"
    assert [rank["restarts"] for rank in head.wait_healed()] == [1, 1]

    head.process.kill()
    wait_for(lambda: not head.processes())
    head = launch(*flags, "--", *engine, env=GPUS)
    assert ranks_with_the_adapter() == {"0", "1"}
    engines = [start["pid"] for start in seen(worker, "argv")]
    assert len(engines) == 3 and engines[-1] == seen(worker, "body", LOAD)[-1]["pid"]
