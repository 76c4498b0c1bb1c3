"""Curated data keeps a picture's pixels, and nothing about who took it, where, or where it lay."""

import io
import json
from pathlib import Path

import pytest
from helpers import rows, run
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from cpo import images
from cpo.miniature import scenes

SECRET = "Ada Lovelace"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PICTURE = scenes.scene("test", 0)["image"].resize((64, 40))
FORMS = [*images.FORMATS, "progressive JPEG", "MPO", "lossless WEBP"]


def saved(form, picture=PICTURE, **options):
    *style, kind = form.split()
    if kind == "MPO":
        options |= {"save_all": True, "append_images": [picture.rotate(180)]}
    buffer = io.BytesIO()
    picture.save(buffer, kind, **dict.fromkeys(style, True), **options)
    return buffer.getvalue()


def personal(form, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist], exif[ExifTags.Base.Orientation] = SECRET, orientation
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET}
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", SECRET)
    notes = {"exif": exif.tobytes(), "xmp": SECRET.encode(), "comment": SECRET, "pnginfo": text}
    return saved(form, icc_profile=PROFILE, **notes) + SECRET.encode()


def key(content):
    return images.key(images.rgb(images.decode(content)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("orientation", [1, 6])
def test_only_the_picture_is_shared(form, orientation):
    original = personal(form, orientation)
    shared = images.for_sharing(original)
    before, after = (Image.open(io.BytesIO(content)) for content in (original, shared))
    assert SECRET.encode() not in shared and set(after.getexif()) <= {ExifTags.Base.Orientation}
    assert key(shared) == key(original) and images.decode(shared).size == images.decode(original).size
    assert after.info.get("icc_profile") == before.info.get("icc_profile")
    assert after.format == ("JPEG" if before.format in ("JPEG", "MPO") else "PNG")
    assert images.for_sharing(shared) == shared


@pytest.mark.parametrize("form", ["JPEG", "progressive JPEG", "PNG"])
def test_a_clean_file_is_unchanged(form):
    assert images.for_sharing(saved(form)) == saved(form)


def test_a_jpeg_is_not_encoded_again():
    assert images.for_sharing(personal("JPEG")) == saved("JPEG", icc_profile=PROFILE)


def test_an_orientation_that_only_xmp_has():
    original = saved("JPEG", xmp=f'<x tiff:Orientation="8" by="{SECRET}"/>'.encode())
    shared = images.for_sharing(original)
    assert SECRET.encode() not in shared and shared.startswith(b"\xff\xd8") and images.decode(shared).size == (40, 64)


def test_awkward_real_pictures(real):
    for path in (real / "awkward").glob("*/*.*g"):
        shared = images.for_sharing(path)
        assert key(shared) == key(path) and shared[:2] == path.read_bytes()[:2]


def test_curated_data_leaks_neither_metadata_nor_paths():
    picture = Path("private folder/a.jpg").resolve()
    picture.parent.mkdir()
    picture.write_bytes(personal("JPEG", 6))
    records = [{"file_name": str(picture)}, {"file_name": str(picture), "id": str(picture)}]
    Path("table.jsonl").write_text("\n".join(map(json.dumps, records)))
    made = rows(run("curate", "--task canny --tiny --data table.jsonl --sampler-steps 1"))
    assert [row["id"] for row in made] == ["a.jpg", "a.jpg"]
    assert SECRET.encode() not in made[0]["image"]["bytes"] and key(made[0]["image"]["bytes"]) == key(picture)
