"""A numpy array that several processes see."""

import mmap
import os
import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastdeploy_dp.ipc.run_folder import RunFolder, folder_path

READY_SIGNAL = "launched_expert_service_signal"


class IPCSignal:
    """`value` is a live view of a file in the run folder that `suffix` names.

    Creating copies `array` in, replacing an earlier signal of that name. Attaching takes only the shape
    from `array`, and raises FileNotFoundError if the signal does not exist.

    It maps a file because `multiprocessing.shared_memory` unlinks a segment as soon as any process that
    attached to it exits, which a restarting rank does.
    """

    def __init__(
        self, name: str, array: NDArray[Any], dtype: DTypeLike, suffix: object = None, create: bool = True
    ) -> None:
        if np.dtype(dtype) != array.dtype:
            raise ValueError(f"dtype {np.dtype(dtype)} is not the array's, {array.dtype}")
        if not name or "/" in name or not array.size:
            raise ValueError("a signal needs a name without a slash and an array that is not empty")
        suffix = "default" if suffix is None else suffix
        self._path = folder_path(suffix) / name
        self._folder = RunFolder(suffix) if create else None
        if create:
            with tempfile.NamedTemporaryFile(dir=self._path.parent, delete=False) as draft:
                draft.write(array.tobytes())
            os.replace(draft.name, self._path)
        self.value = self._map(array.shape, array.dtype)

    def _map(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        count = int(np.prod(shape))
        with self._path.open("r+b") as file:
            if os.fstat(file.fileno()).st_size < count * dtype.itemsize:
                raise ValueError(f"the signal {self._path.name} is smaller than {dtype}{list(shape)}")
            return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype, count).reshape(shape)

    def grow(self, length: int) -> None:
        """Lengthens the first axis with zeros. Views in other processes stay valid."""
        if length > len(self.value):
            os.truncate(self._path, length * self.value.strides[0])
            self.value = self._map((length, *self.value.shape[1:]), self.value.dtype)

    def leave_to_folder(self) -> None:
        """For a creator that also holds the run folder: the signal then goes when the folder does."""
        if self._folder is not None:
            self._folder.release()
            self._folder = None

    def clear(self) -> None:
        """Detaches; `value` keeps a private copy. Only the creator removes the signal."""
        self.value = self.value.copy()
        if self._folder is not None:
            self._path.unlink(missing_ok=True)
            self._folder.release()
            self._folder = None
