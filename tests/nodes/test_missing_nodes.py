from harness.deployment import free_port


def test_a_node_that_waits_in_vain_says_for_whom(launch):
    flags = ["--dp", 2, "--nnodes", 2, "--startup-timeout", 2]
    worker = launch(*flags, "--node-rank", 1, "--head", f"127.0.0.1:{free_port()}", wait=False)
    head = launch(*flags, "--head", f"127.0.0.1:{free_port()}", wait=False)
    assert (head.wait_exit(), worker.wait_exit()) == (1, 1)
    assert "rank 1 waits for node 1 to join; start that node" in head.output
    assert "has not answered in 2 s" in worker.output


def test_the_head_serves_without_a_node_if_enough_ranks_are_ready(launch):
    head = launch("--dp", 2, "--nnodes", 2, "--head", f"127.0.0.1:{free_port()}", "--min-ready-ranks", 1)
    assert [rank["state"] for rank in head.ranks()] == ["ready", "starting"]
    assert head.complete().status_code == 200
