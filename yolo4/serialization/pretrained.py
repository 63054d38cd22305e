"""Public weights that are downloaded into the user's cache when a config or command names them."""

from pathlib import Path

from yolo4.config.loading import PRETRAINED_WEIGHTS
from yolo4.data.downloads import download, list_manifests, read_manifest
from yolo4.errors import UserError
from yolo4.system import get_cache_directory


def fetch_pretrained_weights(name: str) -> Path:
    """Return the cached file for a key of PRETRAINED_WEIGHTS. Download it if it is missing.

    Raises:
        UserError: If the download fails. The message says where to put the file.
    """
    manifest_path = list_manifests()[PRETRAINED_WEIGHTS[name]]
    (remote_file,) = read_manifest(manifest_path).download
    path = get_cache_directory() / "weights" / remote_file.name
    if path.is_file():
        return path
    try:
        return download(manifest_path, path.parent)
    except UserError as error:
        raise UserError(
            f"{name} is not cached, and cannot be downloaded. Save {remote_file.url} as {path}, "
            f"or give the path of a copy. The cause: {error}"
        ) from None
