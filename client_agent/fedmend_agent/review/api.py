"""The review page's backend. Each public method handles one request and returns JSON values."""

import base64
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from threading import Lock
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field
from sqlalchemy import select

from fedmend.data import DataError
from fedmend.errors import InvalidError, NotFoundError
from fedmend.terminal import escape_control_characters
from fedmend_agent.grants import answers, worklists
from fedmend_agent.grants.case_views import CaseRenderer, CaseView
from fedmend_agent.review.queue import CaseQueue
from fedmend_agent.site_directory import SiteDirectory
from fedmend_agent.store import Store
from fedmend_agent.store.tables import Case

log = logging.getLogger(__name__)

PREFETCH_CASE_COUNT = 3
"""How many upcoming cases a response lists, so that the page can load them in advance."""
CACHED_VIEW_COUNT = 8
"""How many rendered cases are kept, so that a volume is not decoded again for each slice."""

JsonObject = dict[str, Any]
Index = Annotated[int, Field(ge=0, lt=1 << 31)]


class CaseRequest(BaseModel, extra="forbid", strict=True):
    """The body of a request by `reader` about the grant named `grant`."""

    grant: str
    reader: Annotated[str, AfterValidator(answers.validate_reader_name)]
    deciding: bool = False
    """Whether the reader is adjudicating disputed cases."""
    number: Index = 0
    """The case number, from 1, or 0 for no case."""


class AnswerRequest(CaseRequest):
    """The body of a request that answers case `number`."""

    label: str | list[Index] | None
    """The name of a class, the indices of the checked labels, or None for "cannot tell"."""


class SliceRequest(CaseRequest):
    """The body of a request for one slice of the volume of case `number`."""

    index: Index


class UndoRequest(CaseRequest):
    """The body of a request that undoes the reader's last answer."""

    confirmed_id: Index | None = None
    """The answer whose removal from a closed grant the reader has confirmed."""


class ReviewApi:
    """Handles the review page's requests, from any thread.

    Args:
        site_directory: Locates the site's data, which is loaded once for each grant.
        store: The site's store.
        reader: The default reader name. If None, the page prompts for one.
        show_labels: Whether a case includes its current label and the model's prediction.
    """

    def __init__(
        self,
        site_directory: SiteDirectory,
        store: Store,
        reader: str | None = None,
        show_labels: bool = False,
    ) -> None:
        self._site_directory = site_directory
        self._store = store
        self._reader = reader and answers.validate_reader_name(reader)
        self._show_labels = show_labels
        self._load_lock = Lock()
        self._renderers: dict[str, CaseRenderer] = {}
        self._get_view = lru_cache(CACHED_VIEW_COUNT)(self._render_view)

    def list_grants(self) -> JsonObject:
        """Return the default reader name and the site's grants, open grants first."""
        with self._store.read() as session:
            grants = worklists.list_grants(session)
            descriptions = [
                worklists.describe_grant(session, grant)
                for grant in sorted(grants, key=lambda grant: not grant.state.is_open)
            ]
        return {"reader": self._reader, "grants": descriptions}

    def get_study(self, request: CaseRequest) -> JsonObject:
        """Return the classes of `request.grant`, the label's name, and whether several apply."""
        with self._store.read() as session:
            spec = worklists.get_grant(session, request.grant).study.spec
        has_check_boxes = self._get_renderer(request.grant).answer_format.has_check_boxes
        return {"classes": spec.classes, "question": spec.data.label, "multiple": has_check_boxes}

    def get_case(self, request: CaseRequest) -> JsonObject:
        """Return case `request.number` with its record, link, and image or middle slice.

        Raises NotFoundError if there is no such case, or if its row changed after the offer, and
        InvalidError if its file cannot be read.
        """
        number = request.number
        view = self._get_view(request.grant, number)
        with self._store.read() as session:
            grant = worklists.get_grant(session, request.grant)
            case = session.get_one(Case, (grant.name, number))
            case_answers = answers.get_answers_by_case(session, grant, [number])[number]
        shown_answers = case_answers if request.deciding else []
        task = self._get_renderer(request.grant).answer_format.task
        return {
            "number": number,
            "sample": case.sample,
            "hints": answers.get_hints(task, case, shown_answers, self._show_labels),
            "record": list(view.record.items()),
            "link": view.link,
            "image": _encode_png(view.images[len(view.images) // 2]) if view.images else None,
            "slice_count": len(view.images),
        }

    def get_slice(self, request: SliceRequest) -> JsonObject:
        """Return slice `request.index` of case `request.number`."""
        images = self._get_view(request.grant, request.number).images
        if request.index >= len(images):
            raise NotFoundError(f"case {request.number} has no slice {request.index + 1}")
        return {"image": _encode_png(images[request.index])}

    def get_progress(self, request: CaseRequest) -> JsonObject:
        """Return the reader's progress in the grant, and the site's grants. Nothing is leased."""
        with self._open_queue(request, writable=False) as queue:
            progress = _describe_progress(queue, include_summary=not request.number)
        return self.list_grants() | {"grant": progress}

    def get_next_cases(self, request: CaseRequest) -> JsonObject:
        """Return the grant's progress and the reader's next cases after `request.number`."""
        with self._open_queue(request) as queue:
            return _advance_queue(queue, request.number + 1)

    def resume_reading(self, request: CaseRequest) -> JsonObject:
        """Return the cases from `request.number` on or, if that is 0, from the last one leased.

        `resumed` is that case's number. If it is not the first of them, the page must say so.
        """
        with self._open_queue(request) as queue:
            number = request.number
            if not number and (lease := queue.get_lease()):
                queue, number = replace(queue, deciding=lease.deciding), lease.number
            return _advance_queue(queue, number) | {"resumed": number}

    def release_case(self, request: CaseRequest) -> JsonObject:
        """Let other readers have case `request.number`, which the reader has left."""
        with self._open_queue(request) as queue:
            if (lease := queue.get_lease()) and lease.number == request.number:
                lease.expires_at = datetime.now(UTC)
        return {}

    def record_answer(self, request: AnswerRequest) -> JsonObject:
        """Save `request.label` for case `request.number`, and return the next cases.

        Raises ConflictError if the case no longer needs this answer, and as `get_case` does if the
        case cannot be shown.
        """
        renderer = self._get_renderer(request.grant)
        task, label = renderer.answer_format.task, request.label
        if isinstance(label, list):
            if max(label, default=0) >= len(task.classes):
                raise InvalidError(f"`label` has indices below {len(task.classes)}; got {label}")
            label = renderer.answer_format.parse_choices([task.classes[index] for index in label])
        number = request.number
        if number in renderer.row_index_by_case or number in renderer.altered_numbers:
            self._get_view(request.grant, number)
        with self._open_queue(request) as queue:
            queue.record_answer(number, label)
            saved = answers.describe_answer(task, label)
            return _advance_queue(queue, number + 1) | {"saved": saved}

    def undo_last_answer(self, request: UndoRequest) -> JsonObject:
        """Undo the reader's last reading or decision, and return the cases from that one on.

        In a closed grant, return only `confirm` until `request.confirmed_id` names the answer.
        Raises NotFoundError if the reader has no answer in `request.grant`.
        """
        with self._open_queue(request) as queue:
            answer, grant = queue.get_last_answer(), queue.grant
            undone = {
                "id": answer.id,
                "number": answer.number,
                "decides": answer.decides,
                "label": answers.describe_answer(grant.study.spec.label_task, answer.label),
            }
            if not grant.state.is_open and request.confirmed_id != answer.id:
                return {"confirm": undone | {"state": grant.state}}
            answers.withdraw_answers(queue.session, [answer], request.reader)
            queue = replace(queue, deciding=answer.decides)
            return _advance_queue(queue, answer.number) | {"undone": undone}

    @contextmanager
    def _open_queue(self, request: CaseRequest, *, writable: bool = True) -> Iterator[CaseQueue]:
        altered_numbers = self._get_renderer(request.grant).altered_numbers
        with self._store.write() if writable else self._store.read() as session:
            grant = worklists.get_grant(session, request.grant)
            yield CaseQueue(session, grant, request.reader, request.deciding, altered_numbers)

    def _render_view(self, grant_name: str, number: int) -> CaseView:
        renderer = self._get_renderer(grant_name)
        with _hide_paths(f"the file of case {number}"):
            return renderer.render_case(number)

    def _get_renderer(self, grant_name: str) -> CaseRenderer:
        """Return the grant's renderer, loading it first if needed. Hold no write lock meanwhile."""
        if grant_name not in self._renderers:
            with self._store.read() as session:
                grant = worklists.get_grant(session, grant_name)
            with self._load_lock, _hide_paths("the site's data", DataError):
                if grant_name not in self._renderers:
                    renderer = CaseRenderer(self._site_directory, self._store, grant)
                    self._renderers[grant_name] = renderer
        return self._renderers[grant_name]


def _advance_queue(queue: CaseQueue, start_number: int) -> JsonObject:
    upcoming = queue.lease_next_case(start_number, PREFETCH_CASE_COUNT)
    progress = _describe_progress(queue, include_summary=not upcoming)
    return {"grant": progress, "upcoming": upcoming, "deciding": queue.deciding}


def _describe_progress(queue: CaseQueue, *, include_summary: bool) -> JsonObject:
    progress = worklists.describe_grant(queue.session, queue.grant)
    progress["left"] = queue.count_pending_cases()
    if include_summary:
        query = select(Case.old, Case.verdict).where(Case.grant == queue.grant.name)
        label_pairs = queue.session.execute(query.where(Case.verdict != Case.old))
        progress["changed"] = answers.count_changes(queue.grant, label_pairs)
        progress["readings"] = replace(queue, deciding=False).count_by_availability()
        progress["decisions"] = replace(queue, deciding=True).count_by_availability()
    return progress


@contextmanager
def _hide_paths(subject: str, error_type: type[Exception] = InvalidError) -> Iterator[None]:
    """Log a reading error and raise one without its text: a path or a cell can reveal a label."""
    try:
        yield
    except (error_type, OSError) as error:
        log.warning("cannot read %s: %s", subject, escape_control_characters(str(error)))
        raise InvalidError(
            f"{subject} cannot be read; the terminal that runs `client_agent review` says why"
        ) from None


def _encode_png(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
