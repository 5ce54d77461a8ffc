"""Statistics of a dataset's contents, and records of the excluded rows and images."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from stedit.errors import InputError

BAD_ROW = "bad row"
NO_FONT = "no font"
MISSING_IMAGE = "missing image"
CORRUPT_IMAGE = "corrupt image"
WRONG_SIZE = "wrong image size"
TOO_SMALL = "too small"
BAD_LABELS = "unreadable labels"
_IMAGE_REASONS = (BAD_LABELS, MISSING_IMAGE, CORRUPT_IMAGE, WRONG_SIZE)


class Problem(NamedTuple):
    """An excluded row or image: its source location (`place`), category and message (`cause`)."""

    place: str
    reason: str
    """The category by which problems are counted."""
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


@dataclass
class IngestStatistics:
    """Counts of the usable, ignored, skipped and rejected items of a dataset."""

    images: int = 0
    pairs: int = 0
    languages: Counter[str] = field(default_factory=Counter)
    """The count of usable regions by language."""
    ignored: Counter[str] = field(default_factory=Counter)
    """The count of well-formed but unusable regions by reason."""
    skipped: list[Problem] = field(default_factory=list)
    """Malformed rows and unreadable images."""
    skipped_image_count: int = 0
    """The number of entries in `skipped` that concern a whole image."""
    rejected: list[Problem] = field(default_factory=list)
    """Pairs that fail a filter."""

    def add(self, other: IngestStatistics) -> None:
        """Add the counts and problems of `other` in place."""
        for name in (entry.name for entry in fields(self)):
            total = getattr(self, name)
            total += getattr(other, name)
            setattr(self, name, total)

    def record_skipped(self, location: str, reason: str, message: str) -> None:
        """Record that the row or image at `location` is skipped."""
        self.skipped.append(Problem(location, reason, message))
        if reason in _IMAGE_REASONS:
            self.skipped_image_count += 1

    @contextmanager
    def catch_row_errors(self, location: str, reason: str = BAD_ROW) -> Iterator[None]:
        """Suppress a parsing error in the block, and record the row at `location` as skipped."""
        try:
            yield
        except KeyError as error:
            self.record_skipped(location, reason, f"has no {error}")
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
            self.record_skipped(location, reason, str(error).removeprefix(f"{location}: "))

    def catch_image_errors(self, location: str) -> AbstractContextManager[None]:
        """Return a context like `catch_row_errors` for an entry with all of an image's labels."""
        return self.catch_row_errors(location, BAD_LABELS)

    def describe_excess_skips(self, max_fraction: float, remaining_images: int = 0) -> str | None:
        """Return an error message if over `max_fraction` of images or rows are skipped, else None.

        The `remaining_images` count as valid, and rows are checked only when none remain.
        """
        checks = [("images", self.skipped_image_count, self.images + remaining_images)]
        if not remaining_images:
            valid_row_count = self.languages.total() + self.ignored.total() + len(self.rejected)
            checks.append(("rows", len(self.skipped) - self.skipped_image_count, valid_row_count))
        for kind, invalid, valid in checks:
            if invalid > max_fraction * (invalid + valid):
                first_problem = next(
                    problem
                    for problem in self.skipped
                    if (problem.reason in _IMAGE_REASONS) == (kind == "images")
                )
                return (
                    f"{invalid} of {invalid + valid} {kind} cannot be used, which exceeds "
                    f"--max-skipped {max_fraction:g}. First problem: {first_problem}"
                )
        return None

    def describe_empty_source(self) -> str | None:
        """Return an error message if there is no usable region, else None."""
        if self.languages:
            return None
        details = [f"{count} ignored: {reason}" for reason, count in self.ignored.most_common(2)]
        if TOO_SMALL in self.ignored:
            details.append("coordinates must be in pixels")
        details += map(str, (self.rejected + self.skipped)[:1])
        return f"no image has a usable region ({'; '.join(details)})"

    def require_labels(self, location: str) -> None:
        """Raise `InputError` if no region of the source at `location` could be parsed."""
        if not (self.languages or self.ignored or self.rejected):
            detail = f" ({self.skipped[0]})" if self.skipped else ""
            raise InputError(f"{location}: no region can be read{detail}; check --format")

    def summarize_counts(self) -> dict[str, Any]:
        """Return the totals and the counts by language and reason, in JSON-serializable form."""
        reasons = {
            "ignored": self.ignored,
            "skipped": Counter(problem.reason for problem in self.skipped),
            "rejected": Counter(problem.reason for problem in self.rejected),
        }
        return {
            "images": self.images,
            "regions": self.languages.total(),
            "pairs": self.pairs,
            **{kind: counter.total() for kind, counter in reasons.items()},
            "languages": dict(self.languages.most_common()),
            "reasons": {kind: dict(counter.most_common()) for kind, counter in reasons.items()},
        }
