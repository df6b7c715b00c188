def test_a_flex_request_makes_way_and_then_gives_the_same_answer(launch):
    served = launch("--dp", 1, "--max-num-seqs", 1)
    request = {"max_tokens": 200, "seed": 1}
    expected = served.stream(**request).whole()
    served.set_fault("slow", 0.05)
    endless = served.stream(max_tokens=8000, service_tier="flex").read_tokens(1)
    assert served.complete(max_tokens=2).status_code == 200
    assert served.metric("request_success_total") == 2
    endless.response.close()

    flex = served.stream(**request, service_tier="flex").read_tokens(2)
    assert served.complete(max_tokens=2).status_code == 200
    served.clear_fault("slow")
    assert flex.whole() == expected
