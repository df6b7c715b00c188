"""Expert parallelism in the built-in engine: each rank holds a share of the experts, and serves them.

`placement` and `coverage` are pure, and the launcher uses them too. The other modules run in a rank.
"""
