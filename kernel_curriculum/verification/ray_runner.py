"""Connects to a Ray cluster and reserves its devices, for `verify`, `grade` and `serve`.

For `verify`, each Ray task opens one device's pool and streams a batch's results back.
"""

import logging
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from ..errors import KcurError, UnavailableError
from ..findings.records import Device, Environment
from ..pool.worker_pool import open_pools
from .local_runner import Attempt, LocalRunner, ProgramResult

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise UnavailableError(
        "--ray requires the extra `ray`. Run pip install '.[verify,ray]' in a clone of kernel-curriculum."
    ) from None

# Batches are large enough to amortize starting a pool, and small enough to balance the load.
_MAX_BATCH_SIZE = 2000
_MIN_BATCHES_PER_DEVICE = 2
_CONNECT_TIMEOUT_SECONDS = 10


class RayCluster:
    """The devices of a connected Ray cluster. A device is one GPU, or one node if `device` is not "cuda".

    Attributes:
        node_ids: The nodes that have a device.
        device_count: The number of devices.
        cpus_per_device: The number of CPUs that one device's workers share.
    """

    def __init__(self, device: Device) -> None:
        gpus_per_device = 1 if device == "cuda" else 0
        resources_by_node = {
            node["NodeID"]: node["Resources"]
            for node in ray.nodes()  # type: ignore[no-untyped-call]
            if node["Alive"]
            and node["Resources"].get("CPU")
            and node["Resources"].get("GPU", 0) >= gpus_per_device
        }
        if not resources_by_node:
            resource_name = "GPU" if gpus_per_device else "CPU"
            raise UnavailableError(f"The Ray cluster has no node with a {resource_name}. Add such a node.")
        device_counts = {
            node_id: resources["GPU"] if gpus_per_device else 1
            for node_id, resources in resources_by_node.items()
        }
        reserved_cpu_count = int(
            min(resources["CPU"] / device_counts[node_id] for node_id, resources in resources_by_node.items())
        )
        self.node_ids = list(resources_by_node)
        self.device_count = int(sum(device_counts.values()))
        self.cpus_per_device = max(1, reserved_cpu_count)
        self._device_resources: dict[str, Any] = {"num_gpus": gpus_per_device, "num_cpus": reserved_cpu_count}

    def create_remote(self, function_or_class: Any, **options: Any) -> Any:
        """Return a Ray remote function or actor class that reserves one device and its CPUs."""
        return ray.remote(**(options | self._device_resources))(function_or_class)


class RayRunner:
    """The `Runner` for the devices of a Ray cluster. `worker_count` is per device."""

    def __init__(self, cluster: RayCluster, device: Device, worker_count: int | None, sandbox: bool) -> None:
        self._cluster = cluster
        self._pool_arguments = device, worker_count, sandbox, cluster.cpus_per_device
        self._environments_by_node = self._query_environments(cluster.node_ids)
        self.environments = list(dict.fromkeys(self._environments_by_node.values()))

    def run_attempts(
        self, attempts: Sequence[Attempt], required_environment: Environment | None = None
    ) -> Iterator[ProgramResult]:
        remote_function = self._cluster.create_remote(
            _run_batch, label_selector=self._build_label_selector(required_environment), max_retries=-1
        )
        pending_by_code = {attempt.job.code: attempt for attempt in attempts}
        # Ray reruns the batch of a failed node and skips as many results as it had already delivered. The
        # rerun completes in a different order, so some results arrive twice and others need another round.
        while pending := list(pending_by_code.values()):
            batch_count = max(
                math.ceil(len(pending) / _MAX_BATCH_SIZE),
                _MIN_BATCHES_PER_DEVICE * self._cluster.device_count,
            )
            batches = filter(None, (pending[start::batch_count] for start in range(batch_count)))
            streams = [remote_function.remote(batch, *self._pool_arguments) for batch in batches]
            for program_result in _iter_completed(streams):
                if pending_by_code.pop(program_result.code, None):
                    yield program_result

    def _query_environments(self, node_ids: list[str]) -> dict[str, Environment]:
        # Unlike a label selector, node affinity fails if the node has just died, instead of waiting for it.
        object_refs = [
            self._cluster.create_remote(
                _get_node_environment, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
            ).remote(*self._pool_arguments)
            for node_id in node_ids
        ]
        return dict(zip(node_ids, ray.get(object_refs), strict=True))

    def _build_label_selector(self, required_environment: Environment | None) -> dict[str, str]:
        """Return a selector for the nodes with `required_environment`. An empty one matches every node."""
        if len(self.environments) == 1:
            return {}
        node_ids = [
            node_id
            for node_id, environment in self._environments_by_node.items()
            if environment == required_environment
        ]
        return {"ray.io/node-id": f"in({','.join(node_ids)})"} if node_ids else {}


@contextmanager
def open_ray_runner(
    address: str, device: Device, worker_count: int | None, sandbox: bool
) -> Iterator[RayRunner]:
    """Yield a runner for the cluster at `address`.

    Raises:
        UnavailableError: The cluster is unreachable or has no suitable node, or a Ray task failed.
    """
    with open_ray_cluster(address, device) as cluster:
        yield RayRunner(cluster, device, worker_count, sandbox)


@contextmanager
def open_ray_cluster(address: str, device: Device) -> Iterator[RayCluster]:
    """Connect to the cluster at `address`. An existing Ray connection is reused and left open.

    Raises:
        UnavailableError: The cluster is unreachable or has no suitable node, or a Ray call failed.
    """
    should_connect = not ray.is_initialized()
    try:
        if should_connect:
            _check_reachable(address)
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise UnavailableError(
            f"Cannot connect to Ray at {address}: {str(error).rstrip('.')}. Check `ray status`."
        ) from None
    try:
        yield RayCluster(device)
    except ray.exceptions.RayError as error:
        raise translate_ray_error(error) from None
    finally:
        if should_connect:
            ray.shutdown()


def translate_ray_error(error: Exception) -> KcurError:
    """Return the `KcurError` that a remote call raised, or an `UnavailableError` for any other failure."""
    if isinstance(cause := getattr(error, "cause", error), KcurError):
        return cause
    return UnavailableError(
        f"Ray failed: {cause}\n"
        "Check that every node has kernel-curriculum[verify] installed. Run the command again to resume."
    )


def _run_batch(attempts: list[Attempt], *pool_arguments: Any) -> Iterator[ProgramResult]:
    with open_pools(*pool_arguments) as pools:
        yield from LocalRunner(pools).run_attempts(attempts)


def _get_node_environment(*pool_arguments: Any) -> Environment:
    with open_pools(*pool_arguments) as pools:
        return pools[0].environment


def _iter_completed(streams: list[Any]) -> Iterator[ProgramResult]:
    """Merge the results of Ray generator tasks in order of arrival."""
    while streams:
        stream: Any = ray.wait(streams)[0][0]
        if (object_ref := next(stream, None)) is None:
            streams.remove(stream)
        else:
            yield ray.get(object_ref)


def _check_reachable(address: str) -> None:
    """Raise `OSError` if `address` accepts no connection. Ray retries a wrong address for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.hostname and url.port:
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
