import struct
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.helpers import write_corrupt_video, write_video
from yolo4.inference.sources import read_frames
from yolo4.inference.video import VideoWriter, read_frame_rate, read_video


@pytest.mark.parametrize("frame_rate", [211.222, 119.881, 65.537, 999.123, 29.97, 0.5])
def test_any_frame_rate_is_written(frame_rate):
    with closing(VideoWriter(Path("clip.mp4"), frame_rate)) as writer:
        for height in (48, 48, 96):
            writer.write(np.zeros((height, 64, 3), np.uint8))
    assert read_frame_rate(Path("clip.mp4")) == pytest.approx(frame_rate, rel=1e-4)
    assert [frame.shape for frame in read_video(Path("clip.mp4"))] == [(48, 64, 3)] * 3


@pytest.mark.parametrize("corrupt_indices", [[0], [15], list(range(5, 50))])
def test_frames_after_corrupt_ones_are_read_with_their_indices(corrupt_indices):
    path = write_corrupt_video(Path("clip.avi"), 60, corrupt_indices)
    errors = []
    frames = list(read_frames(path, on_error=errors.append))
    expected_indices = [index for index in range(60) if index not in corrupt_indices]
    assert [frame.frame_index for frame in frames] == expected_indices
    assert [round(frame.pixels.mean() / 4) for frame in frames] == expected_indices
    assert list(map(str, errors)) == [
        f"clip.avi: frame {index} cannot be decoded." for index in corrupt_indices
    ]


def test_corrupt_frame_is_a_warning_without_an_error_handler(capsys):
    assert len(list(read_frames(write_corrupt_video(Path("clip.avi"), 5, [2])))) == 4
    assert "frame 2 cannot be decoded" in capsys.readouterr().err


def test_corrupt_last_frame_is_reported(capsys):
    assert len(list(read_frames(write_corrupt_video(Path("clip.avi"), 60, [59])))) == 59
    assert "ends after 59 of its 60 frames" in capsys.readouterr().err


def test_truncated_video_is_an_error():
    path = write_video(Path("clip.avi"), 60, "MJPG")
    errors = []
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    frame_count = len(list(read_frames(path, on_error=errors.append)))
    assert 0 < frame_count < 60
    assert f"after {frame_count} of its 60 frames. The file is truncated" in str(errors[0])


def test_transport_stream_in_a_directory_is_read(tmp_path):
    write_video(tmp_path / "clip.ts", 12, "mpg2")
    assert [frame.frame_index for frame in read_frames(tmp_path)] == list(range(12))


def test_rotation_metadata_is_applied():
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    path = Path("phone.mp4")
    with closing(VideoWriter(path, 25)) as writer:
        writer.write(pixels)
    content = bytearray(path.read_bytes())
    matrix_offset = content.index(b"tkhd") + 44
    struct.pack_into(">5i", content, matrix_offset, 0, 1 << 16, 0, -1 << 16, 0)
    path.write_bytes(content)
    (frame,) = read_video(path)
    np.testing.assert_allclose(frame, cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE), atol=16)
