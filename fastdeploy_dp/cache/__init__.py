"""The KV cache's bookkeeping: a rank's pool, its node's store, and transfers of blocks between them.

A rank's token loop decides what is copied (`shared_pool`, `tiers`). A child process, the cache manager
(`manager`), copies the blocks, so that a step never waits for a copy.
"""
