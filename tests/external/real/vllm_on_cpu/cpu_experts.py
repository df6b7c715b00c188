"""A vLLM plugin for tests, which adds what its CPU build lacks for expert parallelism.

That is two collectives with uneven sizes, and support for holding only some experts in its kernel.
"""


def register():
    import torch
    from vllm.distributed import get_ep_group
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    def gather(self, rows, dim=0, sizes=None):
        if isinstance(rows, list):
            return [gather(self, each, dim, sizes) for each in rows]
        parts = [None] * self.world_size
        torch.distributed.all_gather_object(parts, rows.clone(), group=self.cpu_group)
        return torch.cat(parts)

    def sum_and_scatter(self, rows, dim=0, sizes=None):
        total = torch.stack(gather(self, rows).chunk(self.world_size)).sum(0)
        shares = total.split(sizes) if sizes else total.chunk(self.world_size)
        return shares[self.rank_in_group].contiguous()

    def localize(arguments):
        """The kernel numbers its experts from 0. Those of other ranks become expert 0, with no weight."""
        held = arguments["w1"].shape[0]
        if held == arguments["global_num_experts"]:
            return arguments
        is_ours = arguments["topk_ids"] // held == get_ep_group().rank_in_group
        return arguments | {
            "topk_ids": arguments["topk_ids"] % held * is_ours,
            "topk_weights": arguments["topk_weights"] * is_ours,
        }

    if CPUUnquantizedExperts.apply.__module__ != __name__:  # vLLM may call this twice
        CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather, sum_and_scatter
        kernel = CPUUnquantizedExperts.apply
        CPUUnquantizedExperts.apply = lambda self, **arguments: kernel(self, **localize(arguments))
