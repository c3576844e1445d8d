"""Turn each way that a call to the Hub can fail into its cause and the next step."""

import contextlib
import errno
from collections.abc import Iterator

from huggingface_hub import constants, errors, get_token
from huggingface_hub.utils import parse_ratelimit_headers

from gradsnap.errors import InputError
from gradsnap.golden.manifest import MANIFEST_NAME
from gradsnap.hub.uri import Uri

try:
    from huggingface_hub.utils import httpx  # whichever HTTP library this release uses
except ImportError:
    import httpx  # type: ignore[import-not-found, no-redef, unused-ignore]

LOG_IN = "Run `hf auth login`, or set HF_TOKEN."
# The client raises RuntimeError for a failed upload or Xet transfer, and ValueError for a bad answer.
HUB_FAILURES = (OSError, httpx.HTTPError, RuntimeError, ValueError)

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.ENOTDIR)


@contextlib.contextmanager
def explained(uri: Uri, file: str | None = None) -> Iterator[None]:
    """Goes around the download of `file`, or without one, around a push."""
    try:
        yield
    except HUB_FAILURES as error:
        verb = "fetch" if file else "push to"
        raise InputError(f"Cannot {verb} {uri}: {_explain(error, uri, file)}") from None


def _explain(error: BaseException, uri: Uri, file: str | None) -> str:
    if constants.is_offline_mode() and not file:
        return "offline mode is on. Unset HF_HUB_OFFLINE."
    if constants.is_offline_mode():
        return (
            f"offline mode is on, and the cache at {constants.HF_HUB_CACHE} has no sound copy of {file}. "
            f"Unset HF_HUB_OFFLINE, and run `snap pull {uri}` once with a network."
        )
    again = "Run the command again" + ("; finished files stay in the cache." if file else ".")
    # The client wraps the telling error in a general one.
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, errors.HfHubHTTPError):
            return _explain_answer(cause, uri, file)
        if isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            return (
                f"{constants.ENDPOINT} cannot be reached ({cause}). Check the network, the proxy "
                "settings and HF_ENDPOINT."
            )
        if isinstance(cause, httpx.UnsupportedProtocol | errors.FileMetadataError):
            return f"{constants.ENDPOINT} does not answer as a Hub does. Check HF_ENDPOINT and the proxy."
        if isinstance(cause, httpx.TransportError):
            transfer = f"download of {file}" if file else "upload"
            return f"the {transfer} was interrupted ({_first_line(cause)}). {again}"
        if file and isinstance(cause, OSError) and cause.errno in _DISK_ERRORS:
            return (
                f"the cache at {constants.HF_HUB_CACHE} cannot be written ({cause.strerror}). Free some "
                "space, or set HF_HUB_CACHE to another folder."
            )
        cause = cause.__cause__
    return f"{_first_line(error)}. {again}"


def _explain_answer(error: errors.HfHubHTTPError, uri: Uri, file: str | None) -> str:
    status, repo = error.response.status_code, f"{uri.repo_type} repository {uri.repo_id}"
    said = f"HTTP {status}" + (f", {error.server_message[:300]!r}" if error.server_message else "")
    if isinstance(error, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{'datasets/' if uri.repo_type == 'dataset' else ''}{uri.repo_id}"
        token = "Your token has no access yet." if get_token() else f"No token is set. {LOG_IN}"
        return f"the {repo} is gated. Ask for access at {page}. {token}"
    if isinstance(error, errors.RevisionNotFoundError):
        step = "Check the part after the @." if file else "Create the branch first, or leave out the @."
        return f"the {repo} has no revision '{uri.revision}'. {step}"
    if isinstance(error, errors.RemoteEntryNotFoundError) and file == MANIFEST_NAME:
        return f"the {repo} has no {uri.file(file)}, so no golden is there. Check the path."
    if isinstance(error, errors.RemoteEntryNotFoundError) and file:
        return f"its manifest lists {file}, which is not on the Hub. Upload it again with `snap push`."
    if status == 401 and get_token():
        return f"the Hub rejected the token, which is wrong or has expired. {LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        kind = "; a dataset's URI starts with hf://datasets/" if uri.repo_type == "model" else ""
        private = "your token cannot read it." if get_token() else f"it needs a token: none is set. {LOG_IN}"
        return f"the {repo} was not found. Check the name{kind}. If it is private, {private}"
    if status == 401:
        return f"the Hub needs a token, and none is set. {LOG_IN}"
    if status == 402:
        return (
            f"the Hub asks for payment ({said}). The account that owns {uri.repo_id} may be over its storage "
            f"quota, or its plan may have lapsed. Free some storage, or see {constants.ENDPOINT}/settings/billing."
        )
    if status == 403:
        access = "read" if file else "write"
        return f"the Hub forbids it ({said}). Use a token with {access} access to {uri.repo_id}."
    if status == 429:
        limit = parse_ratelimit_headers(error.response.headers)
        wait = f"in {limit.reset_in_seconds} s" if limit else "in a few minutes"
        token = "" if get_token() else f" A token raises the limit. {LOG_IN}"
        return f"the Hub's rate limit was reached. Try again {wait}.{token}"
    if status == 412:
        return "other commits kept landing on the branch, so nothing was committed. Run the command again."
    if status >= 500:
        return f"the Hub is failing ({said}). Try again later."
    return f"the Hub refused the request ({said}). Check the URI and the repository's settings."


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
