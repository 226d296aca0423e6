"""The server's HTTP routes, which are those of KernelGYM."""

import asyncio
import json
from http import HTTPStatus

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from ..errors import UsageError
from ..grading.protocol import MAX_BODY_BYTES, parse_request
from .access import check_authorization, check_request_origin
from .job_queue import Job, JobQueue, QueueFullError, ShutdownError

_RETRY_HEADERS = {"Retry-After": "1"}
_STATUS_BY_ERROR = {
    UsageError: HTTPStatus.BAD_REQUEST,
    ClientDisconnect: HTTPStatus.BAD_REQUEST,
    QueueFullError: HTTPStatus.TOO_MANY_REQUESTS,
    ShutdownError: HTTPStatus.SERVICE_UNAVAILABLE,
}


def create_app(queue: JobQueue, token: str, capacity: int) -> FastAPI:
    """Return the ASGI application.

    Args:
        queue: Runs the gradings and stores their results.
        token: The secret that every route except `/health` requires, or an empty string.
        capacity: The grader's capacity, which `/health` reports.
    """

    async def reject_web_pages(request: Request) -> None:
        check_request_origin(request.headers, token)

    async def require_token(request: Request) -> None:
        check_authorization(request.headers, token)

    async def handle_error(_: Request, error: Exception) -> Response:
        return _create_response({"detail": str(error)}, _STATUS_BY_ERROR[type(error)])

    app = FastAPI(openapi_url=None, dependencies=[Depends(reject_web_pages)])
    for error_class in _STATUS_BY_ERROR:
        app.add_exception_handler(error_class, handle_error)
    protected_routes = APIRouter(dependencies=[Depends(require_token)])

    def find_job(task_id: str) -> Job:
        if (job := queue.get_job(task_id)) is None:
            raise HTTPException(HTTPStatus.NOT_FOUND, "No request has this task_id. Send it to /evaluate.")
        return job

    @app.get("/health")
    async def get_health() -> Response:
        if queue.is_stopping:
            raise ShutdownError
        return _create_response({"status": "healthy", "capacity": capacity})

    @protected_routes.post("/evaluate")
    async def evaluate_kernel(http_request: Request) -> Response:
        request = parse_request(await _read_json_body(http_request))
        job = queue.submit_request(request)
        await _wait_while_connected(job, http_request)
        if job.interrupted:
            raise ShutdownError
        if job.grade and job.grade.outcome == "infra-error":
            failure = {"detail": job.grade.error, "outcome": job.grade.outcome}
            return _create_response(failure, HTTPStatus.SERVICE_UNAVAILABLE)
        return _create_response(job.get_result(request.include_grade))

    @protected_routes.get("/status/{task_id:path}")
    async def get_status(task_id: str) -> Response:
        job = find_job(task_id)
        if job.finished.is_set():
            result = job.get_result()
            return _create_response(
                {k: result[k] for k in ("task_id", "status", "error_message") if result[k]}
            )
        return _create_response({"task_id": task_id, "status": "processing" if job.is_running else "pending"})

    @protected_routes.get("/results/{task_id:path}")
    async def get_result(task_id: str) -> Response:
        job = find_job(task_id)
        if not job.finished.is_set():
            raise HTTPException(HTTPStatus.NOT_FOUND, "This request has no result yet.")
        return _create_response(job.get_result())

    @protected_routes.delete("/tasks/{task_id:path}")
    async def cancel_task(task_id: str) -> Response:
        job = find_job(task_id)
        if job.finished.is_set():
            raise HTTPException(HTTPStatus.NOT_FOUND, "This request has already finished.")
        queue.cancel_job(job)
        return _create_response({"task_id": task_id, "message": "The request was cancelled."})

    app.include_router(protected_routes)
    return app


def _create_response(content: object, status: int = HTTPStatus.OK) -> Response:
    """Unlike `JSONResponse`, this escapes non-ASCII characters, so it can encode lone surrogates."""
    must_retry = status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
    return Response(json.dumps(content), status, _RETRY_HEADERS if must_retry else None, "application/json")


async def _read_json_body(request: Request) -> bytes:
    # An HTML form cannot send this type, and a script needs a CORS preflight, which this server never allows.
    content_type = request.headers.get("content-type", "")
    if content_type.partition(";")[0].strip().lower() != "application/json":
        raise UsageError(f"Content-Type must be application/json, got {content_type!r}.")
    body = bytearray()
    declared_size = int(request.headers.get("content-length", 0))
    if declared_size <= MAX_BODY_BYTES:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    if max(declared_size, len(body)) > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    return bytes(body)


async def _wait_while_connected(job: Job, request: Request) -> None:
    """Wait until `job` is finished. On a disconnect, raise `ClientDisconnect`; the job continues."""
    # The body has been read, so the next ASGI message is the disconnect.
    tasks = [asyncio.ensure_future(job.finished.wait()), asyncio.ensure_future(request.receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if not job.finished.is_set():
        raise ClientDisconnect
