"""Blind pairwise rating of two systems' edits, with DiffSTE's four questions.

The page does not identify the systems. The mapping of sides to systems stays in the store.
"""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import Field, ValidationError

from stedit.errors import InputError
from stedit.metrics.confidence_intervals import compute_mean_interval
from stedit.reporting.study_report import Table
from stedit.reporting.templates import render_template
from stedit.runs.results import ExampleEdit
from stedit.storage.path import StoragePath
from stedit.storage.record import StrictModel

_MAX_VOTE_BYTES = 4 << 20


class Question(NamedTuple):
    protocol: str
    text: str


QUESTIONS = {
    "correct": Question("replace", "Which spells the target text better?"),
    "natural": Question("replace", "Which looks more like an unedited photo, whatever it spells?"),
    "font": Question("restyle", "Which is nearer to the reference in its font alone?"),
    "colour": Question("restyle", "Which is nearer to the reference in its colour alone?"),
}


class Item(StrictModel):
    """One comparison on the page: its question, edit index and side assignment."""

    question: str
    edit: int
    first_is_left: bool


class Key(StrictModel):
    """A rating's stored answer key, which maps each item's sides to the systems."""

    format_version: Literal[1] = 1
    systems: tuple[str, str]
    items: list[Item]

    @staticmethod
    def get_path(store: StoragePath, rating: str) -> StoragePath:
        return store / "ratings" / rating / "key.json"


class Votes(StrictModel):
    """The file that the rating page saves."""

    rating: str = Field(pattern=r"^rating-[0-9a-f]+$")
    rater: str
    """A random ID from the page, so that a file that is passed twice counts once."""
    votes: list[Literal["left", "right", "tie"] | None]

    @classmethod
    def from_file(cls, file: Path) -> Votes:
        if not file.is_file() or file.stat().st_size > _MAX_VOTE_BYTES:
            raise InputError(
                f"{file}: vote file does not exist or exceeds {_MAX_VOTE_BYTES >> 20} MiB"
            )
        try:
            return cls.model_validate_json(file.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise InputError(f"{file}: not a valid vote file ({reason})") from None


def publish_rating(
    store: StoragePath,
    systems: tuple[str, str],
    edits: Mapping[str, Sequence[tuple[ExampleEdit, ExampleEdit]]],
) -> tuple[str, bytes]:
    """Store a new rating's key, and return the rating's name and HTML page.

    `edits` maps each protocol to pairs of examples, in the order of `systems`.
    """
    rng = secrets.SystemRandom()
    name = f"rating-{secrets.token_hex(4)}"
    items = []
    page_items = []
    for key, question in QUESTIONS.items():
        pairs = list(enumerate(edits.get(question.protocol, ())))
        rng.shuffle(pairs)
        # Balance the sides, so that a rater's position bias favors neither system.
        count_per_side = max((len(pairs) + 1) // 2, 1)
        sides = rng.sample([True, False], len(pairs), counts=[count_per_side] * 2)
        for (edit_index, pair), first_is_left in zip(pairs, sides, strict=True):
            items.append(Item(question=key, edit=edit_index, first_is_left=first_is_left))
            left, right = pair if first_is_left else pair[::-1]
            page_items.append((question, left, right))
    Key.get_path(store, name).write_record(Key(systems=systems, items=items))
    return name, render_template("rating.html.j2", name=name, items=page_items)


def count_votes(store: StoragePath, files: Sequence[Path]) -> Table:
    """Return each question's vote counts and the first system's margin in percentage points."""
    ballots = list(map(Votes.from_file, files))
    names = {ballot.rating for ballot in ballots}
    if len(names) > 1:
        raise InputError(f"these votes belong to different ratings: {', '.join(sorted(names))}")
    rating = ballots[0].rating
    key_path = Key.get_path(store, rating)
    if not key_path.exists():
        raise InputError(f"store {store} has no {rating}: pass the --store that created it")
    key = key_path.read_record(Key)
    # If a rater has several files, use the one with the most votes.
    ballots.sort(key=lambda ballot: -ballot.votes.count(None))
    raters = {ballot.rater: ballot.votes for ballot in ballots}
    if any(len(votes) != len(key.items) for votes in raters.values()):
        raise InputError(f"a vote file does not have the {len(key.items)} entries of its rating")
    rows = []
    for question in QUESTIONS:
        margins = []
        edit_indices = []
        for votes in raters.values():
            for vote, item in zip(votes, key.items, strict=True):
                if vote and item.question == question:
                    margins.append(_score_vote(vote, item))
                    edit_indices.append(item.edit)
        counts = Counter(margins)
        bounds = compute_mean_interval(margins, edit_indices)
        interval = (max(bounds[0], -100.0), min(bounds[1], 100.0)) if bounds else (None, None)
        mean_margin = fmean(margins) if margins else None
        rows.append([question, counts[100], counts[-100], counts[0], mean_margin, *interval])
    first, second = key.systems
    return Table(
        "votes",
        f"{first} (first) against {second} (second), by {len(raters)} rater(s)",
        ["question", "first", "second", "ties", "gap", "gap_low", "gap_high"],
        rows,
        "The gap is the first system's percentage of the votes minus the second's, with a 95% "
        "confidence interval.",
    )


def _score_vote(vote: str, item: Item) -> int:
    """Return 100 if `vote` is for the first system, -100 if for the second, and 0 for a tie."""
    if vote == "tie":
        return 0
    is_for_first = (vote == "left") == item.first_is_left
    return 100 if is_for_first else -100
