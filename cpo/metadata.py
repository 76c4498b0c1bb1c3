"""A JPEG without what is not the picture: position, author, comments, thumbnails and appended files.

Saving it again with Pillow would move its pixels, so its segments are copied instead, less those that hold notes.
"""

import re
import struct

from PIL import ExifTags, Image

MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # What starts a segment.
JFIF, EXIF, PROFILE, ADOBE, COMMENT, SCAN, END = 0xE0, 0xE1, 0xE2, 0xEE, 0xFE, 0xDA, 0xD9
NOTES = {*range(0xE0, 0xF0), COMMENT}
COLOUR_NOTES = {(PROFILE, b"ICC_P"), (ADOBE, b"Adobe")}  # With the first bytes of their bodies.


def segment(marker: int, body: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def orientation_segment(image: Image.Image) -> bytes:
    """EXIF with nothing but the orientation. Empty if the picture is upright."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation not in range(2, 9):
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return segment(EXIF, exif.tobytes())


def strip_jpeg(content: bytes, image: Image.Image) -> bytes:
    """`image` is the file as Pillow opened it."""
    orientation = orientation_segment(image)
    kept, position = [content[:2]], 2
    while (found := MARKER.search(content, position)) and found[0][1] != END:
        marker, start = found[0][1], found.end()
        position = start + int.from_bytes(content[start : start + 2])
        body = content[start + 2 : position]
        if marker == JFIF and body.startswith(b"JFIF\0"):
            kept.append(segment(marker, body[:12] + b"\0\0"))  # Its thumbnail's size becomes 0 x 0.
            continue
        kept.append(orientation)  # Once, straight after the JFIF header.
        orientation = b""
        if marker not in NOTES or (marker, body[:5]) in COLOUR_NOTES:
            kept.append(segment(marker, body))
        if marker == SCAN and (following := MARKER.search(content, position)):
            kept.append(content[position : following.start()])  # The compressed pixels.
    return b"".join([*kept, bytes([0xFF, END])])
