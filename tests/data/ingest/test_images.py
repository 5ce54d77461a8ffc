import numpy as np
import pytest
from PIL import ExifTags, Image

from stedit.data.ingest.images import UnusableImageError, load_dataset_image
from stedit.data.ingest.validation import RecordValidator
from stedit.data.shards import deserialize_sample, serialize_sample
from tests.datasets import (
    WORDS,
    get_text_boxes,
    read_source,
    render_text_image,
    write_icdar_directory,
)


def save_rotated(image, file):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(file, exif=exif, quality=95)


SAVERS = {
    "turned.jpg": save_rotated,
    "grey.jpg": lambda image, file: image.convert("L").save(file),
    "cmyk.JPG": lambda image, file: image.convert("CMYK").save(file),
    "palette.png": lambda image, file: image.quantize().save(file),
    "alpha.png": lambda image, file: image.convert("RGBA").save(file),
    "deep.png": lambda image, file: Image.fromarray(np.uint16(image.convert("L")) * 257).save(file),
    "plain.jpeg": lambda image, file: image.save(file),
}


@pytest.mark.parametrize("name", SAVERS)
def test_all_image_modes_load_as_same_sample_and_round_trip_through_shard(tmp_path, name):
    (write_icdar_directory(tmp_path, 1) / "img_0.jpg").unlink()
    SAVERS[name](render_text_image(), tmp_path / f"img_0.{name.split('.')[1]}")
    [sample], _ = read_source(tmp_path, "icdar15")
    assert get_text_boxes([sample]) == list(WORDS.items())
    gray = np.asarray(Image.fromarray(sample.source).convert("L"), float)
    assert np.abs(gray - np.asarray(render_text_image().convert("L"))).mean() < 4
    assert (
        np.abs(
            deserialize_sample(serialize_sample(sample)).source - sample.source.astype(float)
        ).mean()
        < 0.5
    )


def test_large_image_is_downscaled_with_its_regions(tmp_path):
    [sample], _ = read_source(
        write_icdar_directory(tmp_path, 1), "icdar15", RecordValidator("DejaVuSans", max_side=200)
    )
    assert sample.source.shape == (150, 200, 3)
    assert get_text_boxes([sample])[0] == ("Market", (20, 25, 110, 50))


def test_labeled_size_resolves_exif_rotation_or_rejects_image(tmp_path):
    save_rotated(render_text_image(), file := tmp_path / "a.jpg")
    for size in [(400, 300), (300, 400)]:
        assert load_dataset_image(file.read_bytes(), 2048, size).full_size == size
    with pytest.raises(UnusableImageError, match="labels are for 800×600"):
        load_dataset_image(file.read_bytes(), 2048, (800, 600))
