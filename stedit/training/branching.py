"""Branches: runs that continue another run's checkpoint under new settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from stedit.config.loader import diff_settings, load_recipe
from stedit.config.schema import Recipe
from stedit.data.sampler import compute_branch_offset
from stedit.errors import InputError
from stedit.models.model_card import read_run_card
from stedit.runs.checkpoints import Checkpoint
from stedit.runs.history import History
from stedit.runs.registry import BranchPoint, DataPosition, RunRecord, RunStep
from stedit.storage.record import compute_hash
from stedit.training.run_identity import get_stored_identity

_OPTIMIZER_KEYS = {"optimizer", "precision"}
"""The keys of `train` on which the layout of the optimizer's state depends."""


@dataclass(frozen=True)
class Branch:
    """The step that a run continues from."""

    source: RunStep
    source_record: RunRecord
    fresh_optimizer: bool

    @classmethod
    def from_step(cls, source: RunStep, fresh_optimizer: bool) -> Self:
        return cls(source, source.run.read_record(), fresh_optimizer)

    @property
    def point(self) -> BranchPoint:
        return BranchPoint(
            run=self.source.run.name, step=self.source.step, fresh_optimizer=self.fresh_optimizer
        )

    @property
    def digest(self) -> str:
        """Return a hash of what determined the checkpoint, which may since have been deleted."""
        identity = get_stored_identity(self.source_record)
        return compute_hash([identity, self.source.step, self.fresh_optimizer])

    def load_recipe(self, overrides: Sequence[str]) -> Recipe:
        """Return the source's recipe with `overrides`. It keeps its length unless they set one."""
        record = self.source_record
        card = read_run_card(self.source.run)
        recipe = record.recipe.model_copy(update={"model": card.model})  # The card pins its base.
        resized = load_recipe(recipe, ["train.steps=null", *overrides])
        old_config = recipe.get_phase_config(record.phase)
        new_config = resized.get_phase_config(record.phase)
        is_resized = (old_config.steps, old_config.epochs) != (new_config.steps, new_config.epochs)
        length_keys = (f"{record.phase}.steps=", f"{record.phase}.epochs=")
        sets_length = is_resized or any(entry.startswith(length_keys) for entry in overrides)
        return resized if sets_length else load_recipe(recipe, overrides)

    def check_recipe(self, recipe: Recipe) -> None:
        """Raise `InputError` if `recipe`, which is sized in steps, cannot continue the source."""
        step_count = recipe.get_step_count(self.source_record.phase)
        if step_count < self.source.step:
            raise InputError(
                f"train.steps={step_count} is before {self.source.name}: a branch counts its "
                f"steps from the start of its source, so set it above {self.source.step}"
            )
        changes = diff_settings(
            {"train": self.source_record.recipe.train.model_dump(include=_OPTIMIZER_KEYS)},
            {"train": recipe.train.model_dump(include=_OPTIMIZER_KEYS)},
        )
        if changes and not self.fresh_optimizer:
            raise InputError(
                f"the optimizer state of {self.source.name} does not fit these settings "
                f"({'; '.join(changes)}): pass --fresh-optimizer, which keeps the weights and the "
                "step"
            )

    def find_checkpoint(self) -> Checkpoint:
        return self.source.find_checkpoint()

    def compute_data_position(self, batch_size: int) -> DataPosition:
        """Return the position from which batches of `batch_size` continue the source's data."""
        source_batch_size = self.source_record.recipe.train.batch_size
        position = self.source_record.data_position or DataPosition(
            offset=0, slicing_batch_size=source_batch_size
        )
        offset = compute_branch_offset(self.source.step, source_batch_size, batch_size)
        return position.model_copy(update={"offset": position.offset + offset})

    def read_history(self) -> History:
        """Return the source's history up to the branch."""
        return self.source.run.read_history().truncate_to_step(self.source.step)
