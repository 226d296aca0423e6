"""`RemoteGrader`, the client of `kcur serve`."""

import http.client
import json
import os
import random
import time
import uuid
from contextlib import closing
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import msgspec

from ..errors import UnavailableError, UsageError
from ..pool.options import check_timeout
from .protocol import COMPILED_BACKEND, MAX_BODY_BYTES, TOKEN_VARIABLE, EvaluationRequest, check_token
from .results import Grade, apply_kernel_requirement, check_kernel_requirement
from .unjudgeable_log import UnjudgeableTaskLog

_SOCKET_TIMEOUT = 30.0
_MAX_RETRY_DELAY = 2.0
_CONNECTION_CLASSES = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
_CONNECTION_ERRORS = (OSError, http.client.HTTPException)


class RemoteGrader:
    """Grades candidates on a `kcur serve` server. It is thread-safe, and needs neither torch nor a GPU.

    Args:
        url: The server's address, such as "http://grader:10907". The token is the URL's password, or else the
            value of `KCUR_TOKEN`.
        require_kernel: As in `Grader`. It replaces the server's `--require-kernel`.
        compile: Also time each reference under `torch.compile`, and report `speedup_over_compile`.
        timeout: The time limit for one candidate, in seconds. The default is the server's.
        retry_timeout: For how many seconds `grade` retries while the server is unreachable or restarting.

    Attributes:
        url: The server's address, without the password.
        capacity: The number of concurrent `grade` calls that keep the server's workers busy.

    Raises:
        UsageError: An argument is invalid.
        UnavailableError: The server is unreachable.
    """

    def __init__(
        self,
        url: str,
        *,
        require_kernel: float | None = None,
        compile: bool = False,
        timeout: float | None = None,
        retry_timeout: float = 120.0,
    ) -> None:
        try:
            self._address = urlsplit(url)
            self._connection_class = _CONNECTION_CLASSES[self._address.scheme]
            self._host = self._address.netloc.rpartition("@")[2]
            is_valid_url = bool(self._connection_class(self._host).host)
        except (ValueError, KeyError, http.client.InvalidURL):
            is_valid_url = False
        if not is_valid_url:
            # The message omits the value because it can contain the token.
            raise UsageError("url must have the form http://HOST:PORT or http://kcur:TOKEN@HOST:PORT.")
        check_kernel_requirement(require_kernel)
        if timeout is not None:
            check_timeout(timeout)
        self.url = f"{self._address.scheme}://{self._host}{self._address.path.rstrip('/')}"
        self.require_kernel = require_kernel
        self.compile = compile
        self.timeout = timeout
        self.retry_timeout = retry_timeout
        self._headers = {"Content-Type": "application/json"}
        if token := unquote(self._address.password or "") or os.environ.get(TOKEN_VARIABLE, "").strip():
            check_token(token)
            self._headers["Authorization"] = f"Bearer {token}"
        self._unjudgeable_task_log = UnjudgeableTaskLog()
        self.capacity = self._fetch_capacity()

    def grade(
        self,
        reference_code: str,
        candidate_code: str,
        *,
        timeout: float | None = None,
        compile: bool | None = None,
        entry_point: str = "Model",
    ) -> Grade:
        """Check one candidate against a reference, and time it if its outputs are correct.

        The call waits for as long as the server's queue is full.

        Args:
            reference_code: A program that defines `Model`, `get_inputs` and `get_init_inputs`.
            candidate_code: A program that defines `ModelNew`.
            timeout: Overrides the time limit, in seconds.
            compile: Overrides the grader's `compile`.
            entry_point: The name of the reference's class.

        Returns:
            The grade, as from `Grader.grade` but without a seed.

        Raises:
            UsageError: `timeout` is invalid.
            UnavailableError: The server rejected the request, or was unreachable for `retry_timeout` seconds.
        """
        if timeout is not None:
            check_timeout(timeout)
        request = EvaluationRequest(
            task_id=uuid.uuid4().hex,
            reference_code=reference_code,
            kernel_code=candidate_code,
            entry_point=entry_point,
            timeout=timeout or self.timeout,
            reference_backend=COMPILED_BACKEND if (self.compile if compile is None else compile) else None,
            include_grade=True,
        )
        body = json.dumps(msgspec.structs.asdict(request)).encode()
        if len(body) > MAX_BODY_BYTES:
            return Grade(
                outcome="unjudgeable" if len(reference_code) > MAX_BODY_BYTES else "compile-error",
                error=f"the code takes {len(body):,} bytes, which is over the limit of {MAX_BODY_BYTES:,}",
            )
        status, response = self._post_with_retries(body)
        if response.get("outcome") == "infra-error":
            return Grade(outcome="infra-error", error=response["detail"])
        if (grade_fields := response.get("metadata", {}).get("grade")) is None:
            cause = response.get("detail") or response.get("error_message") or "the response has no grade"
            raise UnavailableError(f"The server at {self.url} answered with status {status}: {cause}")
        grade = msgspec.convert(grade_fields, Grade)
        self._unjudgeable_task_log.record_grade(reference_code, grade)
        return apply_kernel_requirement(grade, self.require_kernel)

    def close(self) -> None:
        """Do nothing, because no connection outlives a call. This method exists to match `Grader`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post_with_retries(self, body: bytes) -> tuple[int, dict[str, Any]]:
        """Send the request until it has a final response. Each retry joins the job that is running."""
        last_contact_time = time.monotonic()
        while True:
            try:
                status, response = self._post_request(body)
            except (*_CONNECTION_ERRORS, UnavailableError) as error:
                status, response = HTTPStatus.SERVICE_UNAVAILABLE, {"detail": str(error)}
            if status in (HTTPStatus.ACCEPTED, HTTPStatus.TOO_MANY_REQUESTS):
                last_contact_time = time.monotonic()
            elif status < HTTPStatus.BAD_GATEWAY or response.get("outcome") == "infra-error":
                return status, response
            elif time.monotonic() - last_contact_time >= self.retry_timeout:
                raise UnavailableError(
                    f"The server at {self.url} was unavailable for {self.retry_timeout:g} seconds: "
                    f"{response.get('detail', f'status {status}')}"
                )
            if status != HTTPStatus.ACCEPTED:
                # `SystemRandom` leaves the trainer's seeded generator unchanged.
                time.sleep(random.SystemRandom().uniform(0, _MAX_RETRY_DELAY))

    def _post_request(self, body: bytes) -> tuple[int, dict[str, Any]]:
        """Return the response, or the status ACCEPTED if the server is healthy but has no result yet."""
        try:
            return self._send_request("POST", "/evaluate", body)
        except TimeoutError:
            # This distinguishes a slow grading from a host that failed without closing the connection.
            self._fetch_capacity()
            return HTTPStatus.ACCEPTED, {}

    def _fetch_capacity(self) -> int:
        try:
            status, response = self._send_request("GET", "/health")
        except _CONNECTION_ERRORS as error:
            raise UnavailableError(
                f"Cannot connect to {self.url}: {error}. Check that `kcur serve` is running there."
            ) from None
        if not isinstance(capacity := response.get("capacity"), int):
            cause = response.get("detail", "Check that this is the address of `kcur serve`.")
            raise UnavailableError(f"{self.url}/health answered with status {status}. {cause}")
        return capacity

    def _send_request(self, method: str, route: str, body: bytes | None = None) -> tuple[int, dict[str, Any]]:
        # `http.client` follows no redirect and uses no proxy, so the token reaches only the given host.
        with closing(self._connection_class(self._host, timeout=_SOCKET_TIMEOUT)) as connection:
            connection.request(method, self._address.path.rstrip("/") + route, body, self._headers)
            response = connection.getresponse()
            content = response.read()
        try:
            return response.status, msgspec.convert(json.loads(content), dict[str, Any])
        except ValueError:
            return response.status, {}
