"""Writes a tiny random mixture-of-experts model, and prints the tokens that transformers generates with it.

Run it with vLLM's Python: `write_moe.py TOKENIZER_FOLDER OUTPUT_FOLDER PROMPT_IDS_AS_JSON COUNT`.
"""

import json
import sys

import torch
from transformers import AutoTokenizer, Qwen3MoeConfig, Qwen3MoeForCausalLM

source, folder, prompt, count = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(sys.argv[4])
tokenizer = AutoTokenizer.from_pretrained(source)
torch.manual_seed(0)
config = Qwen3MoeConfig(
    vocab_size=len(tokenizer),
    hidden_size=128,
    moe_intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    num_experts=4,
    num_experts_per_tok=2,
    initializer_range=0.2,
    max_position_embeddings=512,
)
model = Qwen3MoeForCausalLM(config)
model.save_pretrained(folder)
tokenizer.save_pretrained(folder)
output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
print(json.dumps(output[0, len(prompt) :].tolist()))
