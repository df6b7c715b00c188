"""A model's files: download, settings, stop tokens, tensors, tokenizer and chat template."""
