"""Reading images and videos, and storing them."""

import base64
import json

import av
import numpy as np
import pytest
from PIL import Image

from rollbook import Group, RollbookError, open_buffer
from rollbook.errors import ConfigError
from rollbook.policy.vision import media_io
from tests.explorer import stage
from tests.records import column, read_tasks, record

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)


def read(kind="image", **part):
    return media_io.media_of([media_io.load_media({"role": "user", "content": [{"type": kind, **part}]})])[0]


def test_an_image_is_the_same_however_it_is_given(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a b.png")
    data_url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    sources = [PIXELS, Image.fromarray(PIXELS), path, f"file://{path}", path.read_bytes(), data_url]
    items = [
        *(read(image=source) for source in sources),
        read(path=str(path)),
        read("image_url", image_url={"url": data_url}),
    ]
    assert len(set(items)) == 1 and np.array_equal(items[0].pixels, PIXELS)


def test_an_image_looks_as_a_viewer_shows_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone held upright
    Image.fromarray(PIXELS).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read(image=tmp_path / "turned.png").pixels, np.rot90(PIXELS, -1))
    assert read(image=Image.new("RGBA", (2, 2))).pixels.min() == 255
    assert read(image=np.full((2, 2), 0x8000, np.uint16)).pixels.max() == 128


def test_each_image_keeps_to_its_own_limits():
    limits = [{}, {"max_pixels": 150}, {"min_pixels": 2400}, {"min_pixels": 100, "max_pixels": 1000}]
    assert [read(image=PIXELS, **limit).pixels.shape[:2] for limit in limits] == [
        (20, 30),
        (10, 15),
        (40, 60),
        (20, 30),
    ]


def test_frames_are_taken_evenly_from_a_whole_video(tmp_path):
    with av.open(path := tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=10, width=64, height=32)
        for number in range(40):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 64, 3), 6 * number, np.uint8), "rgb24")))
        file.mux(stream.encode())
    for options, fps, numbers in (
        ({}, 2, range(0, 40, 5)),
        ({"max_frames": 4, "max_pixels": 512}, 1, range(0, 40, 10)),
    ):
        clip = read("video", video=path, **options)
        assert (clip.fps, clip.pixels.shape[1]) == (fps, 16 if options else 32)
        np.testing.assert_allclose(clip.pixels.mean(axis=(1, 2, 3)) / 6, numbers, atol=0.7)


@pytest.mark.parametrize(
    ("kind", "part", "cause"),
    [
        ("image", {"url": "https://images.invalid/a.png"}, "downloads nothing"),
        ("image", {"image": b"not an image"}, "cannot identify"),
        ("image", {"image": np.zeros((2, 2, 3))}, "must be uint8"),
        ("image", {"image": 7}, "must be a path"),
        ("image", {}, "names no file"),
        ("image", {"image": PIXELS, "max_pixels": 0}, "must be positive"),
        ("image", {"image": Image.new("1", (9000, 9000))}, "pixels at most"),
        ("video", {"video": []}, "at least one frame"),
        ("audio", {"audio": "a.wav"}, "text, image or video"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(kind, part, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        read(kind, **part)


async def shows_an_image(task, chat):
    await chat.send([PIXELS, "Well?"])


def test_an_image_for_a_text_model_ends_the_run():
    with pytest.raises(ConfigError, match="text-only model"):
        stage.play(f"{__name__}:shows_an_image", ["so"])


def test_a_rows_images_join_its_prompt(tmp_path):
    def prompt(row):
        (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
        return read_tasks(tmp_path / "tasks.jsonl")[0].prompt[-1]["content"]

    (tmp_path / "a.png").touch()
    image, words = {"type": "image", "image": str(tmp_path / "a.png")}, {"type": "text", "text": "Well?"}
    assert prompt({"prompt": "Well?", "image": "a.png"}) == [image, words]
    assert prompt({"prompt": "Well?<image>", "images": ["a.png"]}) == [words, image]
    for part, more in (({"type": "image"}, {"images": ["a.png"]}), ({"type": "image", "image": "a.png"}, {})):
        assert prompt({"messages": [{"role": "user", "content": [words, part]}], **more}) == [words, image]
    for row, cause in (({"images": ["b.png"]}, "no file .*b.png"), ({"images": ["a.png"] * 2}, "1 place.* names 2")):
        with pytest.raises(ConfigError, match=f"line 1: .*{cause}"):
            prompt({"prompt": "<image>", **row})


def group_with_images(name, *arrays):
    inputs = {f"image/{number}": array for number, array in enumerate(arrays)}
    return Group(id=name, experiences=[record(inputs=inputs), record(inputs=inputs, step_rewards=[0, 0, 0, 0, 0.5])])


def test_media_are_stored_once_come_back_exactly_and_go_with_their_last_group(url):
    groups = [group_with_images("a", PIXELS, PIXELS[:5]), group_with_images("b", PIXELS.copy()), group_with_images("c")]
    with open_buffer(url, keep_steps=0) as buffer:
        buffer.put(groups[:1])
        buffer.put(groups)
        for group, stored in zip(groups, (2, 1, 0), strict=True):
            assert column(buffer, "SELECT count(*) FROM media") == [stored]
            lease = buffer.lease(1)
            assert lease.groups == [group]
            lease.ack()


@pytest.mark.parametrize("storage", ["sqlite"])
def test_a_corrupt_image_is_never_trained_on(buffer):
    buffer.put([group_with_images("a", PIXELS)])
    buffer._storage.write(lambda db: db.driver.execute("UPDATE media SET data = substr(data, 1, 99)"))
    with pytest.raises(RollbookError, match="group a is corrupt"):
        buffer.lease(1)
