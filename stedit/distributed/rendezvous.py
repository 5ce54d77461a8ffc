"""The torch.distributed rendezvous of a run's workers."""

import ray
from ray.train.backend import Backend
from ray.train.torch import TorchConfig

from stedit.distributed.cluster import TIMEOUT_SECONDS
from stedit.distributed.ray_patches import create_file_store_backend_class


def create_torch_config(device: str) -> TorchConfig:
    """Return the process group config: a file store if the only node is on loopback, else TCP.

    torch's TCP store would listen on every interface, and query DNS for its peers' host names.
    """
    addresses = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
    config_class = _FileStoreConfig if addresses == ["127.0.0.1"] else TorchConfig
    return config_class("nccl" if device == "cuda" else "gloo", timeout_s=TIMEOUT_SECONDS)


class _FileStoreConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return create_file_store_backend_class()
