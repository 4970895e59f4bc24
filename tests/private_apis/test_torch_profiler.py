import torch
from torch.profiler import ProfilerActivity, profile

from handgrad.private_apis.torch_profiler import allocated_bytes


def test_allocations_and_releases_come_in_order():
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        first, second = torch.empty(1000), torch.empty(500)
        del first, second
    assert allocated_bytes(profiler) == [4000, 2000, -4000, -2000]
