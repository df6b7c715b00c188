"""Generates tokens through one rank of the built-in engine, without a launcher or an API server.

It takes a model and the prompt's token ids, and prints the ids that follow:

    python examples/generate_tokens.py HuggingFaceTB/SmolLM2-135M-Instruct 504 3575 282 4649 314
"""

import sys
import uuid

import zmq

from fastdeploy_dp import Config, ExpertService
from fastdeploy_dp.ipc.messages import Generate, Refusal, Sampling, Step, decode_from_rank, encode


def generate(address, prompt_ids, max_tokens):
    with zmq.Context() as context, context.socket(zmq.DEALER) as rank:
        rank.rcvtimeo, rank.linger = 60_000, 0
        rank.connect(address)
        rank.send(encode(Generate(key=1, prompt=prompt_ids, sampling=Sampling(max_tokens=max_tokens))))
        while True:
            message = decode_from_rank(rank.recv())
            if isinstance(message, Refusal):
                raise RuntimeError(message.reason)
            for output in message.outputs if isinstance(message, Step) else ():
                if output.token is None:
                    raise RuntimeError(f"the request failed: {output}")
                yield output.token
                if output.finish:
                    return


def main(model, *prompt_ids):
    service = ExpertService(Config(model=model, dp=1), 0)
    service.start(uuid.uuid4().hex[:8], 0)  # the suffix names the folder of its socket
    try:
        print(*generate(service.address, [int(each) for each in prompt_ids], max_tokens=16))
    finally:
        service.stop()


if __name__ == "__main__":
    main(*sys.argv[1:])
