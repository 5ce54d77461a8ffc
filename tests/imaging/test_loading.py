from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image

from stedit.errors import InputError
from stedit.imaging.loading import copy_as_editable, open_image, open_mask, put_pixels, to_rgb
from stedit.imaging.region import Box

RAMP = np.tile(np.arange(0, 240, 8, np.uint8), (10, 1))


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RAMP)).save(tmp_path / "turned.png", exif=exif)
    assert (np.asarray(open_image(tmp_path / "turned.png")) == RAMP).all()


def test_16_bit_grayscale_is_scaled_and_keeps_bit_depth():
    sixteen_bit = RAMP.astype(np.uint16) * 257 + 5
    image = Image.fromarray(sixteen_bit)
    assert (to_rgb(image)[..., 0] == RAMP).all()
    result = copy_as_editable(image)
    put_pixels(result, Box(0, 0, 30, 10), np.zeros((*RAMP.shape, 3), np.uint8), RAMP > 100)
    assert (np.asarray(result) == np.where(RAMP > 100, 0, sixteen_bit)).all()


@pytest.mark.parametrize(
    "painted",
    [
        lambda mask: mask,
        lambda mask: mask.astype(np.uint8),
        lambda mask: np.uint8(mask[..., None] * [128, 0, 0]),
        lambda mask: np.uint8(np.where(mask[..., None], 255, [255, 255, 255, 0])),
    ],
    ids=["one bit", "zero and one", "dark red", "white on clear"],
)
def test_common_mask_encodings_load_identically(tmp_path, painted):
    Image.fromarray(painted(RAMP > 100)).save(tmp_path / "mask.png")
    assert (open_mask(tmp_path / "mask.png", (30, 10)) == (RAMP > 100)).all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (RAMP[:5] > 100, "30×5 pixels, but the image is 30×10"),
        (np.uint8((RAMP > 100)[..., None] * [0, 0, 0, 255]), "black and transparent"),
        (RAMP, "is not a binary mask"),
    ],
)
def test_ambiguous_mask_is_rejected(mask, message):
    with pytest.raises(InputError, match=message):
        open_mask(mask, (30, 10))


@pytest.mark.parametrize(("kept", "message"), [(0, "not an image"), (48, "truncated")])
def test_corrupt_file_error_names_file(tmp_path, kept, message):
    file = tmp_path / "broken.png"
    Image.fromarray(RAMP).save(file)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"broken.png: .*{message}"):
        open_image(file)


def test_oversized_image_is_rejected_from_header():
    header = BytesIO(b"P6 12000 11000 255 ")
    with pytest.raises(InputError, match="120 megapixels"):
        open_image(header)


def test_postscript_and_multi_frame_images_are_rejected(tmp_path):
    frames = [Image.fromarray(RAMP), Image.fromarray(RAMP[:, ::-1].copy())]
    frames[0].save(tmp_path / "page.eps")
    frames[0].save(tmp_path / "two.tif", append_images=frames[1:])
    for name, reason in (("page.eps", "not an image"), ("two.tif", "several frames")):
        with pytest.raises(InputError, match=reason):
            open_image(tmp_path / name, single_frame=True)
