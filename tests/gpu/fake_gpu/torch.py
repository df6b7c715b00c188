"""The little of PyTorch that the GPU check uses, over $FAKE_GPUS imaginary devices. See nvidia-smi here."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

uint8 = "uint8"
_all = ",".join(map(str, range(int(os.environ["FAKE_GPUS"]))))
_visible = [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", _all).split(",") if device]
_kernels = []


class _Ones(SimpleNamespace):
    def __getitem__(self, part):
        return _Ones(count=len(range(self.count)[part]))

    def sum(self):
        return self

    def item(self):
        time.sleep(sum(_kernels) / 2e9)
        return self.count


def ones(count, dtype, device):
    Path(os.environ["FAKE_GPU_MEMORY"], f"{_visible[0]} {os.getpid()} {count >> 20}").touch()
    return _Ones(count=count)


cuda = SimpleNamespace(
    device_count=lambda: len(_visible),
    get_device_properties=lambda index: SimpleNamespace(uuid=f"fake-{_visible[index]}"),
    _sleep=_kernels.append,
)
