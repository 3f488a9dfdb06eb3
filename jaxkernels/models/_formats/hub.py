"""Downloads from the Hugging Face hub, with its cache when it does not answer."""

import errno
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
from huggingface_hub import constants, errors

# Seconds to wait for the hub: before turning to the cache, and again if that lacks the files.
_SHORT_WAIT, _LONG_WAIT = 5, 20
# Loading a model asks for files several times, and should wait for a silent hub only once.
_SILENCE_LASTS = 60
_silent_until: dict[str, float] = {}


class _ShownIfSlow(huggingface_hub.utils.tqdm):
    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **options | {"delay": 1, "leave": False})


def download(repository: str, patterns: Sequence[str]) -> tuple[Path, list[str]]:
    """A folder with the files that match `patterns`, and the names of all that the hub lists."""
    options: dict[str, Any] = {"allow_patterns": list(patterns), "tqdm_class": _ShownIfSlow}
    # The errors are those of the hub's HTTP library, which differs between its versions.
    try:
        names = _listing_if_prompt(repository)
        if names is None:
            try:
                cached = huggingface_hub.snapshot_download(
                    repository, local_files_only=True, **options
                )
                return Path(cached), []
            except errors.LocalEntryNotFoundError:
                names = _listing(repository, _LONG_WAIT)
        return Path(huggingface_hub.snapshot_download(repository, **options)), names
    except Exception as error:
        raise OSError(f"{repository}: {_explain(repository, error)}") from error


def _listing(repository: str, seconds: float) -> list[str]:
    """`snapshot_download` begins with the same request, but would wait for ever."""
    info = huggingface_hub.HfApi().model_info(repository, revision="main", timeout=seconds)
    return [file.rfilename for file in info.siblings or ()]


def _listing_if_prompt(repository: str) -> list[str] | None:
    if time.monotonic() < _silent_until.get(repository, 0):
        return None
    try:
        return _listing(repository, _SHORT_WAIT)
    except errors.HfHubHTTPError:
        return []  # a refusal, which the download will meet too, and answer from the cache
    except Exception:
        _silent_until[repository] = time.monotonic() + _SILENCE_LASTS
        return None


def _explain(repository: str, error: BaseException) -> str:
    log_in = "set HF_TOKEN to a token that may read it"
    move = "set HF_HUB_CACHE to another folder"
    for cause in _causes(error):
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{repository}"
            return f"this model is gated: ask for access at {page}, then log in or {log_in}"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return (
                "no such local folder, and the model was not found on the Hugging Face hub: check "
                f"the spelling, or if it is private, log in or {log_in}"
            )
        if status in (401, 403):
            return f"the Hugging Face hub refused access (HTTP {status}): log in or {log_in}"
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return "not in the Hugging Face cache, and HF_HUB_OFFLINE forbids a download: unset it"
        # The hub's Rust downloader passes on only the text of an error.
        if any(os.strerror(code) in str(cause) for code in (errno.ENOSPC, errno.EDQUOT)) or (
            getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        ):
            return f"the disk of {constants.HF_HUB_CACHE} is full: free some space, or {move}"
        if getattr(cause, "errno", None) in (errno.EACCES, errno.EROFS):
            return f"no permission to write to the cache in {constants.HF_HUB_CACHE}: {move}"
    detail = str(error).strip().partition("\n")[0]
    return (
        "not a local path, not in the cache, and not available from the Hugging Face hub at "
        f"{constants.ENDPOINT} ({type(error).__name__}: {detail}): check the network and try again"
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
