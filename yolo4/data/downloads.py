"""Downloads public weights and data sets, which happens only when the user names them."""

import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec

from yolo4.config.yaml_parser import read_yaml
from yolo4.errors import UserError, import_optional_dependency, suggest_closest_name
from yolo4.file_io import StrPath, get_resource_directory
from yolo4.log import log_info

MANIFEST_DIRECTORY = get_resource_directory("data")
TIMEOUT_SECONDS = 60  # to connect, and between reads


class RemoteFile(msgspec.Struct, forbid_unknown_fields=True):
    """One file to download, with its expected checksum and size if they are known."""

    url: Annotated[str, msgspec.Meta(pattern=r"^https?://.+/[^/?#]*\w$")]
    checksum: Annotated[str, msgspec.Meta(pattern=r"^(md5|sha1|sha256):\w+$")] | None = None
    bytes: int | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.url.replace("\\", "/")).name


class DownloadManifest(msgspec.Struct, forbid_unknown_fields=True):
    """The content of a manifest's YAML file."""

    download: Annotated[list[RemoteFile], msgspec.Meta(min_length=1)]
    unpack: str | None = None  # for archives: the data set's directory inside them


def list_manifests() -> dict[str, Path]:
    """Return the paths of the built-in manifests, by name."""
    return {path.stem: path for path in sorted(MANIFEST_DIRECTORY.glob("*.yaml"))}


def read_manifest(path: Path) -> DownloadManifest:
    """Parse the YAML file `path`, or raise a UserError."""
    try:
        return msgspec.convert(read_yaml(path).value, DownloadManifest, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: not a download manifest: {error}.") from None


def format_download_hint(missing_path: Path) -> str:
    """Return a sentence with the command that downloads `missing_path`, or "" if there is none."""
    name = missing_path.name.removesuffix(".weights")
    return f"To fetch it: yolo4 download {name}" if name in list_manifests() else ""


def download(source: StrPath, to: StrPath | None = None) -> Path:
    """Download the files of a manifest, and extract them if they are a data set.

    Args:
        source: The name of a built-in manifest, or the path of a YAML one.
        to: The parent directory of the result; `data` by default.

    Returns:
        The data set's directory, or else the first file.

    Raises:
        UserError: If the manifest is invalid, or a download or its verification fails.
    """
    manifest_path = _find_manifest(str(source))
    manifest = read_manifest(manifest_path)
    output_directory = Path(to or "data").expanduser()
    if manifest.unpack is None:
        paths = [_download_file(file, output_directory) for file in manifest.download]
        return paths[0]

    dataset_directory = output_directory / manifest_path.stem
    if dataset_directory.exists():
        log_info(f"{dataset_directory} already exists.")
        return dataset_directory
    # Complete archives are kept until the end, so that a retry downloads only the others.
    archive_directory = output_directory / f".{manifest_path.stem}-archives"
    archives = [_download_file(file, archive_directory) for file in manifest.download]
    with tempfile.TemporaryDirectory(dir=archive_directory) as temporary_directory:
        extraction_root = Path(temporary_directory, "extracted").resolve()
        for archive in archives:
            _extract_archive(archive, extraction_root)
        extracted = (extraction_root / manifest.unpack).resolve()
        if not (extracted.is_dir() and extracted.is_relative_to(extraction_root)):
            raise UserError(f"{manifest_path}: the archives have no directory {manifest.unpack}.")
        extracted.rename(dataset_directory)
    shutil.rmtree(archive_directory)
    return dataset_directory


def _find_manifest(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix in (".yaml", ".yml") and path.is_file():
        return path
    manifests = list_manifests()
    if manifest_path := manifests.get(name.removesuffix(".weights")):
        return manifest_path
    raise UserError(
        f"{name} is neither a manifest file nor one of: {', '.join(manifests)}."
        + suggest_closest_name(name, manifests)
    )


def _download_file(file: RemoteFile, directory: Path) -> Path:
    pooch = import_optional_dependency("pooch", "download")
    pooch.get_logger().setLevel("ERROR")
    destination = directory / file.name
    if destination.exists():
        if cause := _describe_mismatch(file, destination):
            raise UserError(f"{destination} already exists, and {cause}. Move or delete it first.")
        log_info(f"{destination} already exists.")
        return destination
    log_info(f"Downloading {file.url}")
    directory.mkdir(parents=True, exist_ok=True)
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as temporary_directory:
        try:
            path = Path(
                pooch.retrieve(
                    file.url, None, file.name, temporary_directory, downloader=downloader
                )
            )
        except OSError as error:
            raise UserError(f"{file.url}: the download failed: {error}") from None
        if cause := _describe_mismatch(file, path):
            raise UserError(f"{file.url}: {cause}, so it was deleted.")
        return path.replace(destination)


def _describe_mismatch(file: RemoteFile, path: Path) -> str:
    """Return how the size or checksum of `path` differs from that of `file`, or ""."""
    size = path.stat().st_size
    if file.bytes and size != file.bytes:
        return f"it has {size:,} bytes, not {file.bytes:,}"
    hashes = import_optional_dependency("pooch.hashes", "download")
    return "" if hashes.hash_matches(str(path), file.checksum) else "its checksum is wrong"


def _extract_archive(archive: Path, directory: Path) -> None:
    log_info(f"Extracting {archive.name}")
    try:
        if zipfile.is_zipfile(archive) and archive.suffix == ".zip":
            shutil.unpack_archive(archive, directory)
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(directory, filter="data")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError):
        archive.unlink()
        raise UserError(f"{archive.name}: not a valid archive, so it was deleted.") from None
