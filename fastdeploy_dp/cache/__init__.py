"""The KV cache's bookkeeping: the block pool, the host tier, and transfers of blocks between ranks.

A rank's token loop keeps all indexes (`block_pool`, `tiers`). A child process, the cache
manager (`manager`), copies the blocks, so that a step never waits for a copy.
"""
