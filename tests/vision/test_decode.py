import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from kimijax.config.vision import PatchConfig
from kimijax.data.config import MediaLimits
from kimijax.data.media.decode import BadMediaError, Media, decode, media_file
from kimijax.errors import UserError
from tests.vision.files import encoded, picture, write_video

CONFIG = PatchConfig(patch_size=2, image_patches=60, frame_patches=20)


def levels(pixel_values):
    return (pixel_values.flatten(1).numpy() + 1) * 127.5


def seen(content, config=CONFIG):
    """The image that the patches make up."""
    [(item, _)] = decode(Media("image", "x", content), config)
    _, rows, columns, _ = item.pixels.shape
    patches = item.pixels.reshape(rows, columns, 3, 2, 2)
    return patches.transpose(0, 3, 1, 4, 2).reshape(2 * rows, 2 * columns, 3).astype(int)


@pytest.fixture(scope="module")
def transformers():
    pytest.importorskip("torchvision")
    return pytest.importorskip("transformers")


@settings(max_examples=25)
@given(height=st.integers(4, 60), width=st.integers(4, 60))
@example(height=4, width=1500)
def test_images_match_transformers_processor(transformers, height, width):
    image = picture(height, height, width)
    budget = 5000 if width > 60 else 60
    theirs = transformers.Kimi_K25ImageProcessor(patch_size=2, max_patches=budget)
    expected = theirs(Image.fromarray(image), return_tensors="pt")
    config = CONFIG.override({"image_patches": budget})
    [(item, _)] = decode(Media("image", "x", encoded(image)), config)
    assert [list(item.pixels.shape[:3])] == expected.image_grid_thw.tolist()
    assert np.abs(item.pixels.reshape(-1, 12) - levels(expected.pixel_values)).max() < 1.01


@pytest.mark.parametrize(("count", "clips"), [(2, [1]), (18, [4, 3]), (23, [4, 4, 1])])
def test_video_matches_transformers_processor(transformers, tmp_path, count, clips):
    frames = [picture(n, 14, 22) for n in range(count)]
    shown = decode(media_file(write_video(tmp_path / "v.mkv", frames, rate=5)), CONFIG)
    expected = transformers.Kimi_K25VideoProcessor(patch_size=2, max_patches=20)(
        [np.stack(frames)],
        video_metadata=[{"total_num_frames": count, "fps": 5}],
        return_metadata=True,
        return_tensors="pt",
    )
    assert [len(item.pixels) for item, _ in shown] == clips
    assert [list(item.pixels.shape[:3]) for item, _ in shown] == expected.video_grid_thw.tolist()
    assert [seconds for _, seconds in shown] == expected.video_metadata[0].timestamps[::4]
    pixels = np.concatenate([item.pixels.reshape(-1, 12) for item, _ in shown])
    assert np.abs(pixels - levels(expected.pixel_values_videos)).max() < 1.01


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(seen(encoded(np.rot90(picture(0)), exif=exif)), picture(0))


def test_a_video_is_turned_upright(tmp_path):
    lying = write_video(tmp_path / "v.mkv", [np.rot90(picture(0, 4, 8)).copy()], 2, turn=-90)
    [(item, _)] = decode(media_file(lying), CONFIG)
    [(upright, _)] = decode(Media("image", "x", encoded(picture(0, 4, 8))), CONFIG)
    assert np.array_equal(item.pixels, upright.pixels)


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "PNG"), ("1", "PNG"), ("P", "GIF"), ("CMYK", "TIFF"), ("RGBA", "PNG")]
)
def test_other_modes_become_rgb(mode, kind):
    squares = np.indices((8, 12)).sum(0)[..., None] % 2
    image = (squares * ([255] * 3 if mode in "L1" else [255, 0, 255])).astype(np.uint8)
    assert np.array_equal(seen(encoded(Image.fromarray(image).convert(mode), kind)), image)


def test_sixteen_bits_are_scaled_and_transparency_shows_white():
    assert (seen(encoded(np.full((4, 4), 100 * 257, np.uint16))) == 100).all()
    assert (seen(encoded(np.zeros((4, 4, 4), np.uint8))) == 255).all()
    assert (seen(encoded(Image.new("P", (4, 4)), transparency=0)) == 255).all()


def test_a_pdf_gives_an_image_for_each_page():
    pages = [Image.new("RGB", (6, 4), colour) for colour in ("red", "blue")]
    content = encoded(pages[0], "PDF", save_all=True, append_images=pages[1:])
    shown = decode(Media("pdf", "x", content), CONFIG)
    assert [item.pixels.shape for item, _ in shown] == [(1, 4, 6, 12)] * 2
    assert [item.pixels.reshape(-1, 3, 4).mean((0, 2)).argmax() for item, _ in shown] == [0, 2]
    with pytest.raises(BadMediaError, match=r"x .* 2 .*max_frames"):
        decode(Media("pdf", "x", content), CONFIG, MediaLimits(max_frames=1))


def test_bad_files_are_named(tmp_path):
    frames = [picture(n, 32, 32) for n in range(40)]
    video = write_video(tmp_path / "v.mp4", frames, 2, "mpeg4", "yuv420p", movflags="faststart")
    assert len(decode(media_file(video), CONFIG)) == 10
    whole = {"png": encoded(frames[0]), "mp4": video.read_bytes(), "pdf": encoded(frames[0], "PDF")}
    for suffix, content in whole.items():
        path = tmp_path / f"bad.{suffix}"
        with pytest.raises(BadMediaError, match=f"bad.{suffix}: .*bad.{suffix}"):
            decode(media_file(path), CONFIG)
        for damaged in (b"", b"words", content[: len(content) * 2 // 3]):
            path.write_bytes(damaged)
            with pytest.raises(BadMediaError, match=rf"bad.{suffix} .*\("):
                decode(media_file(path), CONFIG)
        path.write_bytes(content)
        with pytest.raises(BadMediaError, match=f"bad.{suffix} .*max_pixels"):
            decode(media_file(path), CONFIG, MediaLimits(max_pixels=1000))
    with pytest.raises(UserError, match=r"notes\.txt .*png"):
        media_file("notes.txt")


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.mkv", [picture(0)], rate=2)
    with pytest.raises(BadMediaError):
        decode(Media("video", "x", b"ffconcat version 1.0\nfile other.mkv\n"), CONFIG)
