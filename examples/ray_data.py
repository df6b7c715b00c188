"""Answers a column of prompts with Ray Data, from a pool on the same cluster.

pip install 'ray[data]'
python examples/ray_data.py --ray-address auto --replicas 2
"""

import argparse
import secrets

import ray

from fastdeploy_dp import BatchClient, ServerPool

COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Canada", "India", "Norway", "Egypt"]


class AnswerPrompts:
    def __init__(self, base_url: str, model: str, api_key: str) -> None:
        self.client = BatchClient(base_url, model, api_key=api_key, max_tokens=16, temperature=0)

    def __call__(self, batch: dict) -> dict:
        return {**batch, "answer": self.client.infer([{"prompt": str(each)} for each in batch["prompt"]])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ray-address", default="local", help="auto, HOST:PORT, or local for a new cluster")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    # Do not use replicas="auto": it could take every CPU and leave none for the pipeline.
    parser.add_argument("--replicas", type=int, default=1)
    args = parser.parse_args()

    key = secrets.token_hex(16)  # with a key, the pool accepts connections from other nodes
    with ServerPool(args.model, replicas=args.replicas, ray_address=args.ray_address, api_key=key) as pool:
        prompts = ray.data.from_items([{"prompt": f"What is the capital of {each}?"} for each in COUNTRIES])
        answers = prompts.map_batches(
            AnswerPrompts,
            fn_constructor_args=(pool.base_url, pool.model, key),
            batch_size=64,
            compute=ray.data.ActorPoolStrategy(size=1),
            num_cpus=0.5,
        )
        for row in answers.take_all():
            print(f"{row['prompt']} -> {row['answer']!r}")


if __name__ == "__main__":
    main()
