"""An edited image, whose XMP metadata declares that a generative model changed it."""

import errno
import os
from pathlib import Path
from typing import Any, TypedDict, cast

from PIL import Image

from stedit.imaging.saving import PRESERVED_INFO_KEYS, encode_image
from stedit.storage.path import StoragePath

# The IPTC digital source type of an image that a generative model changed in part.
SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
XMP_CREATOR_ATTRIBUTE = 'xmp:CreatorTool="stedit"'
_XMP = f"""<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
 xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/"
 Iptc4xmpExt:DigitalSourceType="{SOURCE_TYPE}" {XMP_CREATOR_ATTRIBUTE}/>
</rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>"""


class EditReport(TypedDict):
    """The result of the edit of one region."""

    text: str
    polygon: list[list[float]]
    """The region's corners in pixels, clockwise from the top left of its text."""
    found: str | None
    """The source text that `find` matched, or None without `find`."""
    seed: int
    """The seed of the selected candidate."""
    read: str | None
    """The OCR text of the result. None if OCR did not run or does not support the script."""


class EditedImage(Image.Image):
    """A Pillow image with edit reports, whose `save` writes its color profile and XMP metadata."""

    @classmethod
    def from_image(cls, image: Image.Image, edits: list[EditReport]) -> EditedImage:
        """Convert `image` to an `EditedImage` in place.

        Only the `PRESERVED_INFO_KEYS` metadata is retained. EXIF is dropped, because its
        thumbnail would show the old text.

        Args:
            image: The edited pixels. Its class and `info` are replaced.
            edits: One report per edited region.

        Returns:
            The same object as `image`.
        """
        retained_info: dict[Any, Any] = {
            name: image.info[name] for name in PRESERVED_INFO_KEYS if name in image.info
        }
        image.info = {**retained_info, "xmp": _XMP.encode(), "edits": edits}
        image.__class__ = cls
        return cast(EditedImage, image)

    @property
    def edits(self) -> list[EditReport]:
        """One `EditReport` per edited region, in the order in which the edits were applied."""
        return self.info["edits"]

    @staticmethod
    def format_job_key(key: str) -> bytes:
        """Return the XMP attribute that `signed(key)` adds, to search for in an encoded file.

        Args:
            key: The key that was passed to `signed`.
        """
        return f' xmp:Nickname="{key}"'.encode()

    def set_job_key(self, key: str) -> EditedImage:
        """Store `key` in the XMP metadata, so that a batch can detect an up-to-date output.

        Args:
            key: A hash of the job's inputs. It replaces any earlier key, and is not XML-escaped.

        Returns:
            This image, modified in place.
        """
        creator = XMP_CREATOR_ATTRIBUTE.encode()
        self.info["xmp"] = _XMP.encode().replace(creator, creator + self.format_job_key(key))
        return self

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        """Write the image with its color profile and XMP metadata.

        Args:
            fp: A local path, which is replaced atomically, or a writable binary file object.
            format: PNG, JPEG, WEBP, TIFF or AVIF. Defaults to the extension of `fp`'s name.
            **params: Pillow encoder options, which override the defaults.

        Raises:
            InputError: The format is unsupported or cannot encode this image.
            OSError: The file cannot be written; `PermissionError` if it is read-only.
        """
        is_path = isinstance(fp, str | os.PathLike)
        name = fp if is_path else getattr(fp, "name", "")
        filename = f"image.{format}" if format else str(name)
        data = encode_image(self, filename, **params)
        if not is_path:
            fp.write(data)
            return
        path = Path(fp).absolute()
        # An atomic replacement needs only the directory's permission, so check the file's here.
        if path.exists() and not os.access(path, os.W_OK, effective_ids=True):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        StoragePath(str(path)).write_bytes(data)
