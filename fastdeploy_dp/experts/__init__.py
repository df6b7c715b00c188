"""Expert parallelism in the built-in engine: each rank holds a share of the experts, and serves them.

`placement` is pure, and the launcher uses it too. The other modules run in a rank.
"""
