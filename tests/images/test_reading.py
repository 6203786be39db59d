"""Which images an input may name, and what becomes of a row whose image cannot be used."""

import io
import os

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import write_batch
from support.images import CAT, DOG, asking, data_address
from support.models.vision import picture
from warmbatch.formats.images.checks import MAX_BYTES, check_image
from warmbatch.jobs import shards
from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.options import InputOptions, check_options
from warmbatch.storage import keys
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.errors import BadRequest, Refused

CAT_DIGEST = check_image(CAT).digest


def read(folder, addresses, **options):
    """Return for each address its image's digest, or the failure of its row."""
    path = write_batch(folder / "batch.jsonl", [asking(address) for address in addresses])
    with open_input(str(path), check_options(InputOptions, options), "model") as source:
        return [row.failure or row.request.images[0].digest for row in source.rows(seed=0)]


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_an_images_size_is_that_of_the_upright_picture(format):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    is_turned = format not in ("GIF", "BMP")
    image = check_image(picture(0, size=(40, 20), format=format, **{"exif": exif} if is_turned else {}))
    assert (image.width, image.height) == ((20, 40) if is_turned else (40, 20))


RED, BLUE = (PIL.Image.new("RGB", (9, 9), colour) for colour in ("red", "blue"))
UNUSABLE = {
    "is damaged": lambda: CAT[:-200],
    "is in none of the formats": lambda: saved(RED, "EPS"),
    "several frames": lambda: saved(RED, "TIFF", save_all=True, append_images=[BLUE]),
    "200 times as long": lambda: picture(0, size=(2000, 1)),
    "8 bits": lambda: saved(PIL.Image.new("I;16", (9, 9)), "PNG"),
    "more than 67,108,864 pixels": lambda: saved(PIL.Image.new("1", (9000, 8000)), "PNG"),
    "more than 20 MiB": lambda: CAT + bytes(MAX_BYTES),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_an_unusable_image_fails_its_row_alone(tmp_path, cause):
    (tmp_path / "bad").write_bytes(UNUSABLE[cause]())
    first, failure, last = read(
        tmp_path, [data_address(CAT), "bad", data_address(CAT)], allowed_local_media_path=str(tmp_path)
    )
    assert (first, last) == (CAT_DIGEST, CAT_DIGEST)
    assert failure.message.startswith("The image ") and cause in failure.message


@settings(max_examples=60)
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.integers(0, 300), st.binary(min_size=1, max_size=4))
def test_damage_anywhere_is_a_rows_error_or_does_no_harm(format, at, junk):
    data = picture(0, size=(12, 9), format=format)
    try:
        image = check_image(data[:at] + junk + data[at + len(junk) :])
    except BadRequest as error:
        assert error.code in ("invalid_image", "image_too_large")
    else:
        assert image.width and image.height


def test_a_path_works_only_within_the_allowed_folder(tmp_path):
    (allowed := tmp_path / "my pictures").mkdir()
    (sibling := tmp_path / "my pictures 2").mkdir()
    for folder in (allowed, sibling):
        (folder / "cat.png").write_bytes(CAT)
    (allowed / "link.png").symlink_to(sibling / "cat.png")
    os.mkfifo(allowed / "pipe")
    inside = [(allowed / "cat.png").as_uri(), str(allowed / "cat.png"), "cat.png"]
    outside = [str(sibling / "cat.png"), str(sibling / "absent.png"), "../my pictures 2/cat.png", "link.png", "a\0b"]
    outside.append("s3://bucket/cat.png")
    found = read(tmp_path, [*inside, *outside, "absent.png", "pipe"], allowed_local_media_path=str(allowed))
    assert found[:3] == [CAT_DIGEST] * 3
    assert [each.code for each in found[3:]] == ["image_not_allowed"] * 6 + ["image_not_found"] * 2
    assert {each.code for each in read(tmp_path, [*inside, "batch.jsonl"])} == {"image_not_allowed"}
    with pytest.raises(Refused, match="no folder"):
        read(tmp_path, inside, allowed_local_media_path=str(tmp_path / "absent"))


def test_cells_as_windows_and_pandas_write_them(tmp_path):
    (tmp_path / "img").mkdir()
    (tmp_path / "img" / "cat.png").write_bytes(CAT)
    cells = ["img\\cat.png", ".\\img\\cat.png", '["img\\/cat.png"]', "['img/cat.png']", "C:\\img\\cat.png"]
    tiny = picture(0, size=(2, 2), format="BMP")
    pq.write_table(pa.table({"text": cells, "bytes": [tiny] * 4 + [b"junk"]}), path := tmp_path / "table.parquet")
    found = {}
    for column in ("text", "bytes"):
        with open_input(str(path), InputOptions(prompt="What?", image=column), "model") as source:
            found[column] = [row.failure.code if row.failure else row.request.images[0].size for row in source.rows(0)]
    assert found == {"text": [len(CAT)] * 4 + ["image_not_allowed"], "bytes": [len(tiny)] * 4 + ["invalid_image"]}


def test_only_allowed_hosts_are_asked_even_after_a_redirect(tmp_path, site):
    other_host = site.url.replace("127.0.0.1", "localhost")
    site.replies = {"/cat": CAT, "/moved": "/cat", "/away": f"{other_host}/secret", "/loop": "/loop", "/busy": 503}
    assert read(tmp_path, [f"{site.url}/cat"])[0].code == "image_not_allowed"
    assert not site.requests
    addresses = [site.url + path for path in ("/cat", "/cat", "/moved", "/away", "/loop", "/busy", "/gone?key=hidden")]
    found = read(tmp_path, addresses, allowed_media_domains=["127.0.0.1"])
    assert found[:3] == [CAT_DIGEST] * 3
    assert [each.code for each in found[3:]] == ["image_not_allowed", *["image_unreachable"] * 3]
    assert "status 404" in found[-1].message and "hidden" not in found[-1].message
    assert [site.requests[path] for path in ("/cat", "/secret", "/busy")] == [2, 0, 2]


@pytest.mark.parametrize("domain", ["https://example.com", "example.com/pictures", "*.example.com", "example.com:80"])
def test_a_domain_that_could_never_match_is_refused(domain):
    with pytest.raises(Refused, match="host name"):
        check_options(InputOptions, {"allowed_media_domains": [domain]})


def stored_job(tmp_path, rows, job=None, **options):
    store = DirectoryStore(tmp_path / "store")
    job = job or new_job(now=0.0, input_name="batch", model="model")
    path = write_batch(tmp_path / "batch.jsonl", rows)
    with open_input(str(path), check_options(InputOptions, options), "model") as source:
        sizes = shard_input(store, job, source).shard_rows
    return store, job, [shards.read_shard(store, job.id, number) for number in range(len(sizes))]


def test_an_image_is_stored_once_and_its_rows_share_a_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_TOKENS", 3000)
    rows = [asking(data_address(image), question) for question in "abc" for image in (CAT, DOG)]
    store, job, stored = stored_job(tmp_path, rows)
    assert len(list(store.list(keys.image(job.id, "")))) == 2
    assert [len({row.request.images[0].digest for row in shard}) for shard in stored] == [1, 1]
    assert not any(image.data or image.address for shard in stored for row in shard for image in row.request.images)


def test_shards_that_are_written_again_have_the_same_rows_whatever_the_addresses_give_now(tmp_path, site):
    site.replies = {"/a": CAT}
    rows = [asking(f"{site.url}/a"), asking(f"{site.url}/b")]
    store, job, first = stored_job(tmp_path, rows, allowed_media_domains=["127.0.0.1"])
    store.delete(keys.manifest(job.id))
    store.delete_all(keys.shards(job.id))
    site.replies = {"/a": DOG, "/b": CAT}
    assert stored_job(tmp_path, rows, job, allowed_media_domains=["127.0.0.1"])[2] == first
