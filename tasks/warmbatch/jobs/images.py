"""A job's images. They are read and checked when it is created, and kept in its store, where workers find them."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import asdict, replace

from warmbatch.concurrency import in_parallel
from warmbatch.formats.images.checks import MAX_IMAGES, UNREACHABLE, CheckedImage, check_image
from warmbatch.formats.images.sources import ImageSource, inline_bytes, is_inline
from warmbatch.formats.row import Row
from warmbatch.jobs.records import JobRecord
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.record import Record
from warmbatch_worker.request import Image, Request
from warmbatch_worker.result import Failure

_THREADS = 8
_ROWS_AHEAD = 16
_ADDRESSES_KEPT = 10_000


class _Outcome(Record, frozen=True):
    """What reading one address gave."""

    image: CheckedImage | None = None
    failure: Failure | None = None


class ImageReader:
    """Replaces the addresses in rows with what is known of their images. With a job, it also stores the images."""

    def __init__(self, source: ImageSource, into: tuple[Store, JobRecord] | None = None) -> None:
        self._source = source
        self._into = into
        self._outcomes: OrderedDict[str, Future[_Outcome]] = OrderedDict()  # By the address's digest.

    def rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Yield the rows in their order. A row with an image that cannot be used fails."""
        ahead: deque[tuple[Row, list[Future[_Outcome] | None]]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            for row in rows:
                images = row.request.images if row.request else []
                if not images and not ahead:
                    yield row
                    continue
                if len(images) > MAX_IMAGES:
                    message = f"The row has {len(images):,} images, and may have {MAX_IMAGES}; split it."
                    row = replace(row, request=None, failure=Failure("invalid_image", message, "messages"))
                    images = []
                ahead.append((row, [self._start(image.address, pool) if image.address else None for image in images]))
                if len(ahead) >= _ROWS_AHEAD:
                    yield _with_outcomes(*ahead.popleft())
            yield from (_with_outcomes(*each) for each in ahead)

    def _start(self, address: str, pool: ThreadPoolExecutor) -> Future[_Outcome]:
        name = address_digest(address)
        if name not in self._outcomes:
            self._outcomes[name] = pool.submit(self._settled, address, name)
            if len(self._outcomes) > _ADDRESSES_KEPT:
                self._outcomes.popitem(last=False)
        return self._outcomes[name]

    def _settled(self, address: str, name: str) -> _Outcome:
        """Return what the address first gave this job. Whoever writes its shards again must get the same rows."""
        if self._into is None or is_inline(address):
            return self._read(address)
        store, job = self._into
        key = keys.image_outcome(job.id, name)
        return records.read(store, key, _Outcome) or records.create_if_absent(store, key, self._read(address))

    def _read(self, address: str) -> _Outcome:
        try:
            data = inline_bytes(address) if is_inline(address) else self._source.read(address)
            image = check_image(data)
        except BadRequest as error:
            return _Outcome(failure=Failure.of(error))
        if self._into:
            store, job = self._into
            records.write_bytes(store, keys.image(job.root_id, image.digest), data)
        return _Outcome(image=image)


def address_digest(address: str) -> str:
    return hashlib.sha256(address.encode(errors="surrogatepass")).hexdigest()


def _with_outcomes(row: Row, outcomes: list[Future[_Outcome] | None]) -> Row:
    """An image that could not be fetched keeps its address, and the row its request, so that a retry can try again."""
    if not row.request or not outcomes:
        return row
    images = []
    failures = []
    for number, (image, future) in enumerate(zip(row.request.images, outcomes, strict=True), 1):
        outcome = future.result() if future else _Outcome()
        if outcome.failure:
            subject = f"Image {number}" if len(outcomes) > 1 else "The image"
            failures.append(replace(outcome.failure, message=f"{subject} {outcome.failure.message}"))
        images.append(replace(image, address="", **asdict(outcome.image)) if outcome.image else image)
    if lasting := next((failure for failure in failures if failure.code != UNREACHABLE), None):
        return replace(row, request=None, truncation=None, failure=lasting)
    return replace(row, request=row.request.with_images(images), failure=next(iter(failures), None))


class StoredImages:
    """The bytes of the images that some of a job's rows have."""

    def __init__(self, store: Store, job: JobRecord, rows: Iterable[Row]) -> None:
        images = (image for row in rows if row.request and not row.failure for image in row.request.images)
        digests = list(dict.fromkeys(image.digest for image in images))
        contents = in_parallel(lambda digest: records.require_bytes(store, keys.image(job.root_id, digest)), digests)
        self._contents = dict(zip(digests, contents, strict=True))

    def fill(self, request: Request) -> Request:
        images: list[Image] = [replace(image, data=self._contents[image.digest]) for image in request.images]
        return request.with_images(images)

    def clear(self) -> None:
        """Let go of the bytes, so that each image lives only as long as its requests."""
        self._contents.clear()
