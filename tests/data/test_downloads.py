import hashlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import yolo4
from tests.helpers import run_command, write_text
from yolo4.data.downloads import list_manifests, read_manifest
from yolo4.data.load import load_dataset

CONTENT = b"weights" * 1000


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path != "/truncated.weights":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", len(CONTENT))
        self.end_headers()
        self.wfile.write(CONTENT[:100])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "a.weights").write_bytes(CONTENT)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http_server:
        http_server.requests = []
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield http_server
        http_server.shutdown()


def write_manifest(server, name, file_fields="", unpack=""):
    return write_text(
        Path("custom.yaml"), f"download: [{{url: '{server.url}/{name}', {file_fields}}}]\n{unpack}"
    )


def list_downloaded_files():
    return [path for path in Path("data").rglob("*") if path.is_file()]


def test_file_is_downloaded_once_with_a_progress_bar(server):
    manifest = write_manifest(
        server, "a.weights", f"checksum: 'sha1:{hashlib.sha1(CONTENT).hexdigest()}'"
    )
    assert "100%" in run_command("download", manifest).stderr
    assert yolo4.download(manifest).read_bytes() == CONTENT
    assert server.requests == ["/a.weights"] and list_downloaded_files() == [Path("data/a.weights")]


@pytest.mark.parametrize(
    ("name", "file_fields", "message"),
    [
        ("a.weights", "checksum: 'md5:00'", "checksum is wrong"),
        ("a.weights", "bytes: 5", "7,000 bytes, not 5"),
        ("truncated.weights", "", "the download failed"),
        ("missing.weights", "", "404"),
    ],
)
def test_failed_download_leaves_no_file(server, name, file_fields, message):
    with pytest.raises(yolo4.UserError, match=message):
        yolo4.download(write_manifest(server, name, file_fields))
    assert not list_downloaded_files()


def test_existing_different_file_is_not_overwritten(server):
    existing_file = write_text(Path("data/a.weights"), "other content")
    with pytest.raises(yolo4.UserError, match="already exists"):
        yolo4.download(write_manifest(server, "a.weights", "bytes: 7000"))
    assert existing_file.read_text() == "other content"


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_extracted_dataset_loads_by_its_manifest(
    server, synthetic_dataset, tmp_path, archive_format
):
    archive = Path(
        shutil.make_archive(
            tmp_path / "set", archive_format, synthetic_dataset.parent, synthetic_dataset.name
        )
    )
    manifest = write_manifest(server, archive.name, unpack=f"unpack: {synthetic_dataset.name}")
    with pytest.raises(yolo4.UserError, match=r"yolo4 download custom\.yaml --to \.$"):
        load_dataset(manifest)
    assert not server.requests
    assert yolo4.download(manifest, to=".") == Path("custom")
    assert len(load_dataset(manifest).get_split("train")) == 20
    assert {path.name for path in Path().iterdir()} == {"custom", "custom.yaml"}


def test_invalid_archive_leaves_no_dataset(server):
    with pytest.raises(yolo4.UserError, match="not a valid archive"):
        yolo4.download(write_manifest(server, "a.weights", unpack="unpack: ."))
    assert not list_downloaded_files() and not Path("data/custom").exists()


def test_built_in_manifests_are_valid_and_suggested_for_a_missing_model():
    for path in list_manifests().values():
        assert read_manifest(path).download[0].name
    assert {"yolov4", "yolov4-tiny", "yolov4.conv.137", "coco", "voc", "bccd"} <= set(
        list_manifests()
    )
    with pytest.raises(yolo4.UserError, match=r"To fetch it: yolo4 download yolov4-tiny$"):
        yolo4.load("yolov4-tiny.weights")
