# Prefill and decode ranks from one launcher: long prompts no longer interrupt open streams.
#   fastdeploy-dp serve --config configs/prefill_decode.yaml
prefill:
  dp: 1
decode:
  dp: 2
min_prefill_tokens: 64  # a prompt with fewer uncached tokens goes straight to a decode rank
