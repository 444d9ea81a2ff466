"""Files from the Hugging Face hub, and from its local cache."""

from pathlib import Path


class DownloadError(Exception):
    """The message is the first line of the cause."""


class AccessDeniedError(DownloadError):
    """The repository is gated, and the user's token has no access."""


class MissingFileError(DownloadError):
    """The repository exists, and has no such file."""


def find_cached_file(repository: str, file_name: str, revision: str | None) -> Path | None:
    """Returns the file in the cache's `snapshots/<commit>/` directory. Uses no network."""
    import huggingface_hub

    path = huggingface_hub.try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download_file(
    repository: str, file_name: str, revision: str | None, force_download: bool = False
) -> Path:
    """Returns the file's path in the cache, or raises a `DownloadError`."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        path = huggingface_hub.hf_hub_download(
            repository, file_name, revision=revision, force_download=force_download
        )
    # With `force_download`, an unreachable hub is a `ValueError`.
    except (OSError, RuntimeError, ValueError, errors.HTTPError, errors.XetDownloadError) as error:
        error_class = DownloadError
        if isinstance(error, errors.GatedRepoError):
            error_class = AccessDeniedError
        elif isinstance(error, errors.RemoteEntryNotFoundError):
            error_class = MissingFileError
        raise error_class(str(error).partition("\n")[0][:200]) from error
    return Path(path)
