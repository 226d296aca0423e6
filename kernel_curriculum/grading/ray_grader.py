"""`RayGrader`, which distributes gradings over one `Grader` per device of a Ray cluster."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, Self, cast

import ray
from ray.exceptions import RayError, RayTaskError

from ..errors import KcurError, UnavailableError, UsageError
from ..findings.records import Environment
from ..verification.ray_runner import open_ray_cluster, translate_ray_error
from .grader import Grader
from .results import Baseline, Grade

_DEVICE_TIMEOUT_SECONDS = 600
_STARTUP_GRACE_SECONDS = 30
_RESTART_DELAY_SECONDS = 5
_CLOSE_TIMEOUT_SECONDS = 30
_MAX_CALLS_PER_ACTOR = 256
_MAX_TRACKED_REFERENCES = 16_384
# Measuring a reference costs several gradings. An actor that has measured it is therefore preferred until
# its load exceeds another actor's by this fraction of its capacity.
_REFERENCE_AFFINITY = 0.5


class _GraderActor:
    """The `Grader` of one device. It starts in a method, because Ray wraps a constructor's exception."""

    def start_grader(self, options: dict[str, Any]) -> tuple[Environment, int]:
        self._grader = Grader(**options)
        return self._grader.environment, self._grader.capacity

    def call_grader(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._grader, method_name)(*args, **kwargs)

    @ray.method(concurrency_group="control")
    def close_grader(self) -> None:
        self._grader.close()


@dataclass(eq=False)
class _Replica:
    """A running `_GraderActor`, and the calls that it has received."""

    actor: Any
    environment: Environment
    capacity: int
    active_call_count: int = 0
    reference_hashes: deque[int] = field(default_factory=lambda: deque(maxlen=_MAX_TRACKED_REFERENCES))

    def compute_cost(self, reference_hash: int) -> float:
        load = self.active_call_count / self.capacity
        return load - _REFERENCE_AFFINITY * (reference_hash in self.reference_hashes)


class RayGrader:
    """Has the interface of `Grader`, and runs one `Grader` on each device of a Ray cluster.

    If a node is lost, its calls are repeated on the other nodes, and its graders restart as soon as the
    cluster has free devices. All methods are thread-safe.

    Args:
        address: The address of the cluster, such as "auto" or "HOST:6379".
        device: "cuda" for each GPU of the cluster, or "cpu" for each node.
        **options: The keyword arguments of `Grader`, except `gpus`.

    Attributes:
        environment: The hardware and library versions of one device.
        capacity: The number of concurrent `grade` calls that keep all devices busy.

    Raises:
        UsageError: An argument is invalid.
        UnavailableError: The cluster is unreachable or has no free device, or a node cannot start a grader.
    """

    def __init__(self, address: str, device: Literal["cuda", "cpu"], **options: Any) -> None:
        if options.get("gpus") is not None:
            raise UsageError("gpus cannot be combined with --ray, because Ray assigns the GPUs. Remove gpus.")
        self._condition = threading.Condition()
        self._close_lock = threading.Lock()
        self._replicas: list[_Replica] = []
        self._starting_actors: list[Any] = []
        self._startup_error: KcurError | None = None
        self._active_call_count = 0
        self._is_closed = False
        with ExitStack() as stack:
            cluster = stack.enter_context(open_ray_cluster(address, device))
            self._device_count = cluster.device_count
            self._options = {**options, "device": device, "cpu_count": cluster.cpus_per_device}
            self._actor_class = cluster.create_remote(
                _GraderActor,
                max_concurrency=_MAX_CALLS_PER_ACTOR,
                concurrency_groups={"control": 1},
                scheduling_strategy="SPREAD",
            )
            self._supervisors = [
                threading.Thread(target=self._supervise_device, daemon=True)
                for _ in range(cluster.device_count)
            ]
            for supervisor in self._supervisors:
                supervisor.start()
            stack.callback(self._stop_supervisors)
            replicas = self._wait_for_startup()
            self._exit_stack = stack.pop_all()
        # The choice must not depend on the order of startup, because resuming compares environments.
        self.environment = min((replica.environment for replica in replicas), key=repr)
        self.capacity = sum(replica.capacity for replica in replicas) * self._device_count // len(replicas)

    def grade(self, reference_code: str, candidate_code: str, **options: Any) -> Grade:
        """Run `Grader.grade` on one device, with the same arguments.

        Raises:
            UsageError: An option is invalid, or the grader is closed.
            UnavailableError: The cluster has had no usable device for ten minutes.
        """
        arguments = reference_code, candidate_code
        try:
            grade, replica = self._call_with_failover("grade", arguments, options)
            # A faulty node fails quickly and so has the lowest load. A caller's retry would go to it again.
            if grade.outcome == "infra-error" and any(other is not replica for other in self._replicas[:]):
                grade, _ = self._call_with_failover("grade", arguments, options, avoided_replica=replica)
        except RayError as error:
            return Grade(outcome="infra-error", error=f"every attempt lost its Ray node: {error}")
        return cast(Grade, grade)

    def baseline(self, reference_code: str, **options: Any) -> Baseline:
        """Run `Grader.baseline` on one device, with the same arguments.

        Raises:
            UsageError: The grader is closed.
            UnavailableError: The cluster has no usable device, or every attempt lost its node.
        """
        try:
            baseline, _ = self._call_with_failover("baseline", (reference_code,), options)
        except RayError as error:
            raise translate_ray_error(error) from None
        return cast(Baseline, baseline)

    def close(self) -> None:
        """Abort the running calls and release the devices. Further calls have no effect."""
        with self._close_lock:
            self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_for_startup(self) -> list[_Replica]:
        """Wait for the first device, and briefly for the others, which another job may have reserved."""
        with self._condition:
            self._wait_for_device(lambda: bool(self._replicas or self._startup_error))
            self._condition.wait_for(
                lambda: len(self._replicas) == self._device_count or self._startup_error,
                _STARTUP_GRACE_SECONDS,
            )
            if self._startup_error:
                raise self._startup_error
            return list(self._replicas)

    def _wait_for_device(self, is_ready: Callable[[], bool]) -> None:
        if not self._condition.wait_for(lambda: is_ready() or self._is_closed, _DEVICE_TIMEOUT_SECONDS):
            raise self._startup_error or UnavailableError(
                f"The Ray cluster has had no free device for {_DEVICE_TIMEOUT_SECONDS} seconds. "
                "Check `ray status`, and run the command again to resume."
            )
        if self._is_closed:
            raise UsageError("This grader is closed. Create a new grader.")

    def _call_with_failover(
        self,
        method_name: str,
        arguments: tuple[str, ...],
        options: dict[str, Any],
        avoided_replica: _Replica | None = None,
    ) -> tuple[Any, _Replica]:
        """Return a `Grader` method's result, and the replica that ran it. `arguments[0]` is the reference."""
        # All nodes can fail at once. The limit stops a candidate that kills each node on which it runs.
        remaining_retry_count = self._device_count + 1
        while True:
            replica = self._acquire_replica(hash(arguments[0]), avoided_replica)
            try:
                return ray.get(replica.actor.call_grader.remote(method_name, *arguments, **options)), replica
            except RayError as error:
                # An `UnavailableError` means that the node cannot start workers any more.
                if isinstance(error, RayTaskError) and not isinstance(error.cause, UnavailableError):
                    raise translate_ray_error(error) from None
                with self._condition, suppress(ValueError):
                    self._replicas.remove(replica)
                if not remaining_retry_count:
                    raise
                remaining_retry_count -= 1
            finally:
                with self._condition:
                    replica.active_call_count -= 1
                    self._active_call_count -= 1
                    self._condition.notify_all()

    def _acquire_replica(self, reference_hash: int, avoided_replica: _Replica | None) -> _Replica:
        with self._condition:
            self._wait_for_device(lambda: bool(self._replicas))
            replica = min(
                self._replicas, key=lambda each: (each is avoided_replica, each.compute_cost(reference_hash))
            )
            if reference_hash not in replica.reference_hashes:
                replica.reference_hashes.append(reference_hash)
            replica.active_call_count += 1
            self._active_call_count += 1
            return replica

    def _supervise_device(self) -> None:
        """Keep one actor running until the grader closes. Ray queues a new actor until a device is free."""
        while True:
            with self._condition:
                if self._is_closed:
                    return
                actor = self._actor_class.remote()
                self._starting_actors.append(actor)
            replica = self._start_replica(actor)
            with self._condition:
                self._starting_actors.remove(actor)
                if replica:
                    self._replicas.append(replica)
                self._condition.notify_all()
                while replica in self._replicas and not self._is_closed:
                    self._condition.wait()
            with suppress(RayError):
                ray.get(actor.close_grader.remote(), timeout=_CLOSE_TIMEOUT_SECONDS)
            ray.kill(actor)
            if replica is None:
                with self._condition:
                    self._condition.wait_for(lambda: self._is_closed, _RESTART_DELAY_SECONDS)

    def _start_replica(self, actor: Any) -> _Replica | None:
        """Return the replica of a new actor, or None if its grader fails to start or its node is lost."""
        try:
            return _Replica(actor, *ray.get(actor.start_grader.remote(self._options)))
        except RayError as error:
            if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
                self._startup_error = translate_ray_error(error)
            return None

    def _stop_supervisors(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
            for actor in self._starting_actors:
                ray.kill(actor)
        for supervisor in self._supervisors:
            supervisor.join()
        # Ray terminates the process if a thread is still inside a Ray call when it disconnects.
        with self._condition:
            self._condition.wait_for(lambda: not self._active_call_count)
