"""Small media files, made on the spot."""

import io
import json

import numpy as np
from PIL import Image


def picture(seed, height=8, width=12):
    """Smooth, so that it survives resizing and compression."""
    coarse = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def write_video(path, frames, rate, codec="ffv1", pix_fmt="bgr0", turn=0, **options):
    import av

    with av.open(str(path), "w", options=options) as video:
        stream = video.add_stream(codec, rate)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames[0].shape[:2], pix_fmt
        if turn:
            stream.set_display_rotation(turn)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
    return path


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def captioned(folder, count=24):
    """A folder of pictures of varying size, and the JSON Lines file that lists them."""
    folder.mkdir(exist_ok=True)
    for n in range(count):
        (folder / f"{n}.png").write_bytes(encoded(picture(n, 4 + n % 5, 4 + n % 3)))
    records = ({"image": f"{n}.png", "text": f"n{n}"} for n in range(count))
    return write_lines(folder / "captions.jsonl", records)
