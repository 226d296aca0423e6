"""Runs the application on uvicorn until a signal or an event stops it."""

import asyncio
import resource
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from .app import create_app
from .job_queue import JobQueue

GRACE_PERIOD = 10.0
"""The time that running gradings have to finish after SIGTERM, in seconds."""

# The connections that are allowed in addition to one for each queued request, such as idle ones.
_EXTRA_CONNECTION_COUNT = 1024
_GRADER_DESCRIPTOR_COUNT = 4096
# Clients reuse an idle connection for up to 30 s, and fail the rollout if the server is just closing it.
_KEEP_ALIVE_TIMEOUT = 75
_POLLING_PERIOD = 1.0
_RESPONSE_TIMEOUT = 2


class HttpServer(uvicorn.Server):
    """A uvicorn server that answers every open request before it stops.

    Args:
        queue: Runs the gradings.
        token: The secret that clients must send, or an empty string.
        capacity: The grader's capacity.
        on_ready: Called when the server accepts requests.
        stop_event: Setting it stops the server, as SIGTERM and SIGINT do.
    """

    def __init__(
        self,
        queue: JobQueue,
        token: str,
        capacity: int,
        on_ready: Callable[[], object],
        stop_event: threading.Event,
    ) -> None:
        max_connection_count = queue.max_queue + _EXTRA_CONNECTION_COUNT
        _raise_descriptor_limit(max_connection_count + _GRADER_DESCRIPTOR_COUNT)
        config = uvicorn.Config(
            create_app(queue, token, capacity),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            limit_concurrency=max_connection_count,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT,
            timeout_graceful_shutdown=_RESPONSE_TIMEOUT,
        )
        super().__init__(config)
        self._queue = queue
        self._on_ready = on_ready
        self._stop_event = stop_event

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop_event.is_set()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # The base class would raise the signal again after its shutdown, before the grader is closed.
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._queue.interrupt_jobs)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        grading_count = self._queue.outcome_counts.total()
        await self._queue.stop(GRACE_PERIOD)
        if self._queue.outcome_counts.total() > grading_count:
            # Some clients ignore the response to their POST, and then fetch the result.
            await asyncio.sleep(_POLLING_PERIOD)
        await super().shutdown(sockets)


def _raise_descriptor_limit(descriptor_count: int) -> None:
    """Raise the soft limit, which is often 1,024, so that connections cannot starve the grader."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        descriptor_count = min(descriptor_count, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < descriptor_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptor_count, hard_limit))
