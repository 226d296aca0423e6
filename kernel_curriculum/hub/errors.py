"""Translates `huggingface_hub` exceptions into errors that give a hint and contain no credential."""

import json
import logging
import re
import time
from collections.abc import Iterator

from huggingface_hub import constants, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

from ..curriculum.layout import CARD_FILE
from ..errors import KcurError, UnavailableError

LOGIN_HINT = "Run `hf auth login`, or set HF_TOKEN."

# The Hub applies its rate limits in windows of 5 minutes.
_MAX_RETRY_AFTER_SECONDS = 310
# hf_xet reports an HTTP error as a plain ConnectionError, whose message contains the status.
_XET_AUTHORIZATION_PATTERN = re.compile(r"HTTP status client error \((40[13]) ")
_logger = logging.getLogger(__name__)


class HubClientError(KcurError):
    """The Hub rejected a request with an HTTP 4xx response. `error_code` is its `X-Error-Code` header."""

    def __init__(self, message: str, status_code: int, error_code: str | None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.error_code = error_code


class TransientError(UnavailableError):
    """A failure that a retry may resolve.

    Attributes:
        may_have_succeeded: The Hub may have applied the request despite the failure.
        retry_after_seconds: The delay that the Hub requested, or 0 if it requested none.
    """

    def __init__(
        self, message: str, *, may_have_succeeded: bool = True, retry_after_seconds: int = 0
    ) -> None:
        super().__init__(message)
        self.may_have_succeeded = may_have_succeeded
        self.retry_after_seconds = retry_after_seconds

    def wait_before_retry(self, attempt: int) -> None:
        """Sleep for `retry_after_seconds`, or else for an exponential backoff. `attempt` starts at 1."""
        if self.retry_after_seconds:
            _logger.warning("The Hub's rate limit was reached. Retrying in %d s.", self.retry_after_seconds)
        time.sleep(self.retry_after_seconds or 0.25 * 2**attempt)


class InvalidResponseError(TransientError):
    """A response did not have the format of the Hub's API, as with a proxy's error or login page."""

    def __init__(self) -> None:
        super().__init__(
            f"The response from {get_redacted_endpoint()} is not in the format of the Hub's API. "
            "Check HF_ENDPOINT and any proxy, then run the command again."
        )


def translate_error(repo_id: str, error: BaseException) -> KcurError:
    """Return the `KcurError` for an exception that `huggingface_hub` raised in a call about `repo_id`."""
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | KeyError | TypeError):
        return InvalidResponseError()
    endpoint = get_redacted_endpoint()
    for cause in _iter_causes(error):
        if isinstance(cause, OfflineModeIsEnabled):
            return UnavailableError(f"Cannot access {repo_id} in offline mode. Unset HF_HUB_OFFLINE.")
        if isinstance(cause, httpx.LocalProtocolError | UnicodeEncodeError):
            return KcurError(f"The Hub token contains invalid characters. {LOGIN_HINT}")
        if isinstance(cause, httpx.UnsupportedProtocol | httpx.InvalidURL):
            return UnavailableError(f"HF_ENDPOINT is {endpoint}. Set it to an absolute https:// URL.")
        if isinstance(cause, httpx.TransportError):
            was_sent = not isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            return TransientError(
                f"Cannot reach the Hub at {endpoint} ({redact_credentials(cause) or type(cause).__name__}). "
                "Check the network and HF_ENDPOINT, then run the command again.",
                may_have_succeeded=was_sent and not _is_card_validation(cause.request),
            )
        if isinstance(cause, HfHubHTTPError):
            return _translate_http_error(repo_id, cause)
    if match := _XET_AUTHORIZATION_PATTERN.search(str(error)):
        message = f"The Hub denied a file transfer for {repo_id} (HTTP {match[1]})."
        return HubClientError(
            f"{message} {LOGIN_HINT}" if match[1] == "401" else message, int(match[1]), None
        )
    if isinstance(error, ValueError):
        return KcurError(f"huggingface_hub rejected the request: {redact_credentials(error)}")
    return TransientError(f"A transfer failed: {redact_credentials(error)}\nRun the command again.")


def create_gated_error(repo_id: str, status_code: int) -> HubClientError:
    message = f"{repo_id} is gated. Request access on its Hub page, and log in. {LOGIN_HINT}"
    return HubClientError(message, status_code, "GatedRepo")


def split_endpoint() -> tuple[str, str]:
    """Return HF_ENDPOINT without its `user:password@` part, and that `user:password`, which may be empty."""
    scheme, separator, address = constants.ENDPOINT.partition("://")
    prefix, address = (scheme + separator, address) if separator else ("", scheme)
    userinfo, _, host = address.rpartition("@")
    return prefix + host, userinfo


def get_redacted_endpoint() -> str:
    return split_endpoint()[0]


def redact_credentials(message: object) -> str:
    """Return `str(message)` without the Hub token and without the `user:password@` part of any URL."""
    text, token = re.sub(r"//[^/\s]*@", "//", str(message)), get_token()
    return text.replace(token, "<token>") if token else text


def _translate_http_error(repo_id: str, error: HfHubHTTPError) -> KcurError:
    response = error.response
    status_code, error_code = response.status_code, response.headers.get("X-Error-Code")
    detail = f"HTTP {status_code}"
    if error.server_message:
        detail += f": {redact_credentials(error.server_message)}"
    if status_code == 429:
        delay_seconds = _get_retry_after_seconds(response)
        message = f"The Hub's rate limit was reached ({detail}). Run the command again"
        if delay_seconds > _MAX_RETRY_AFTER_SECONDS:
            return UnavailableError(f"{message} in {delay_seconds} s.")
        return TransientError(
            f"{message} later.", may_have_succeeded=False, retry_after_seconds=delay_seconds
        )
    if status_code >= 500 or status_code == 408:
        return TransientError(
            f"The Hub returned a server error ({detail}). Run the command again later.",
            may_have_succeeded=not _is_card_validation(response.request),
        )
    if error_code == "GatedRepo":
        return create_gated_error(repo_id, status_code)
    if error_code == "RevisionNotFound":
        message = f"{repo_id} has no such revision. Check the revision against the repo's history."
    elif status_code == 401 and not get_token():
        message = f"{repo_id} is private or does not exist, and no Hub token was found. {LOGIN_HINT}"
    elif status_code == 401 and _is_token_omitted(response.request):
        message = (
            f"{repo_id} is private or does not exist. Unset HF_HUB_DISABLE_IMPLICIT_TOKEN to send the token."
        )
    elif error_code == "RepoNotFound":
        message = f"There is no dataset {repo_id} that this token can read. Check the repo id. {LOGIN_HINT}"
    elif status_code == 400 and _is_card_validation(response.request):
        message = f"The Hub rejected the dataset card ({detail}). Correct {CARD_FILE}, then build again."
    elif status_code == 401:
        message = f"The Hub rejected the token ({detail}). {LOGIN_HINT}"
    else:
        message = f"The Hub rejected a request for {repo_id} ({detail})."
    return HubClientError(message, status_code, error_code)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _is_card_validation(request: httpx.Request) -> bool:
    """Return whether `request` is the README check that `HfApi.create_commit` sends before the commit."""
    return request.url.path.endswith("/validate-yaml")


def _is_token_omitted(request: httpx.Request) -> bool:
    return constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and "Authorization" not in request.headers


def _get_retry_after_seconds(response: httpx.Response) -> int:
    rate_limit = parse_ratelimit_headers(response.headers)
    if rate_limit is not None and rate_limit.remaining == 0:
        return rate_limit.reset_in_seconds + 1
    retry_after = response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0
