"""A model's files: download, settings, tensors, tokenizer and chat template."""
