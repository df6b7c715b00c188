"""The text format in which models write their reasoning: Qwen 3's, QwQ's and DeepSeek-R1's."""

OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"
TAGS = (OPENING_TAG, CLOSING_TAG)
SPACES = " \n"  # the characters that models put around the tags
