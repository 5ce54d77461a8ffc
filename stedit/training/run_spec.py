"""A resolved training command, and the records that it writes when its run starts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Final

from stedit.config.loader import diff_settings
from stedit.config.schema import Phase, Recipe
from stedit.console import logger
from stedit.data.sampler import GlobalBatchSampler, derive_data_seed
from stedit.data.shards import Dataset, RowGroup
from stedit.errors import CorruptFileError, InputError
from stedit.models.model_card import ModelCard, copy_model, read_card
from stedit.runs.checkpoints import (
    Checkpoint,
    Sharding,
    list_checkpoints,
    list_complete_checkpoints,
)
from stedit.runs.registry import (
    Run,
    RunRecord,
    StudyMembership,
)
from stedit.storage.path import StoragePath
from stedit.training.branching import Branch
from stedit.training.run_identity import (
    get_run_identity,
    get_stored_identity,
)

DATA_VERSION: Final = 2


@dataclass(frozen=True)
class RunSpec:
    """A resolved training command: its run, its recipe and the model that it starts from."""

    run: Run
    phase: Phase
    recipe: Recipe
    parent: StoragePath | None
    parent_digest: str | None
    generation: int
    data_digests: dict[int, str]
    """The digest of its data under each `RunRecord.data_version`."""
    plugin_digests: dict[str, str]
    branch: Branch | None = None
    membership: StudyMembership | None = None
    fresh_optimizer: bool = False
    """Whether to discard the optimizer state of a checkpoint that is sharded differently."""

    def check_resumable(self) -> None:
        """Raise `InputError` if the run exists with other settings, or cannot resume with these."""
        if self.run.exists() and (changes := self.list_differences(self.run.read_record())):
            raise InputError(
                f"run {self.run.name!r} exists with other settings ({'; '.join(changes)}): "
                "choose another --name"
            )
        train = self.recipe.train
        if self.run.has_model():
            return
        checkpoints = list_complete_checkpoints(self.run.checkpoint_directory)
        if self.branch and not checkpoints:
            checkpoints = [self.branch.find_checkpoint()]
        if train.optimizer == "adamw" or self.fresh_optimizer:
            return
        for checkpoint in checkpoints:
            with suppress(CorruptFileError):
                saved = checkpoint.read_manifests()[0].sharding
                requested = Sharding.from_config(train)
                changes = diff_settings(
                    {"train": saved.model_dump()}, {"train": requested.model_dump()}
                )
                if changes:
                    raise InputError(
                        f"run {checkpoint.run_name!r} has a checkpoint that is sharded differently "
                        f"({'; '.join(changes)}), and {train.optimizer}'s state cannot be "
                        "resharded. Resume with the earlier values, or pass --fresh-optimizer to "
                        f"`stedit {self.phase}`, which keeps the weights and the step"
                    )
                return

    def list_differences(self, record: RunRecord) -> list[str]:
        """Return the settings in which the run of `record` would get other weights."""
        data_digest = self.data_digests[record.data_version]
        identity = get_run_identity(
            self.phase, self.recipe, self.parent_digest, data_digest, self.plugin_digests
        )
        return diff_settings(get_stored_identity(record), identity)

    def has_same_evaluation(self, record: RunRecord) -> bool:
        """Return whether `record` has the data settings and sampling settings of this spec."""
        stored = record.recipe
        requested = self.recipe
        same_sampling = stored.sampling_settings == requested.sampling_settings
        return same_sampling and stored.data == requested.data

    def get_or_create_card(self) -> ModelCard:
        """Return the model card, with the base revision that the run started on.

        The first call stores the card, because a hub name may later resolve to another revision.
        """
        file = self.run.initial_card_file
        if not file.exists():
            card = ModelCard.from_recipe(self.recipe, self.phase, self.generation)
            file.create_exclusively(card.model_dump_json().encode())
        card = file.read_record(ModelCard)
        card.verify_base()
        return card.with_sampling(self.recipe)

    def get_model(self) -> StoragePath:
        """Return the finished run's model, or a copy of it with this spec's sampling settings."""
        card = read_card(self.run.model_directory)
        if card.sampling_settings == self.recipe.sampling_settings:
            return self.run.model_directory
        variant = self.run.get_variant_directory(self.recipe.sampling_settings)
        copy_model(self.run.model_directory, card.with_sampling(self.recipe), variant)
        return variant

    def with_membership(self, member: StudyMembership) -> RunSpec:
        """Return a copy that belongs to the study that `member` names."""
        return replace(self, membership=member)

    def build_record(self, dataset: Dataset, validation_dataset: Dataset) -> RunRecord:
        """Return the run's record. A resumed run keeps its stored data digest and origin."""
        branch = self.branch
        batch_size = self.recipe.train.batch_size
        data_version = branch.source_record.data_version if branch else DATA_VERSION
        record = RunRecord(
            phase=self.phase,
            recipe=self.recipe,
            dataset=dataset.name,
            validation_set=validation_dataset.compute_fingerprint("validation"),
            parent=self.run.format_location(self.parent) if self.parent else None,
            plugin_digests=self.plugin_digests,
            parent_digest=self.parent_digest,
            generation=self.generation,
            branched_from=branch.point if branch else None,
            data_position=branch.compute_data_position(batch_size) if branch else None,
            data_digest=self.data_digests[data_version],
            data_version=data_version,
            member=self.membership,
            competes=self.membership is None,
            started=datetime.now(UTC),
        )
        if not self.run.exists():
            return record
        stored = self.run.read_record()
        fixed_keys = ["generation", "data_digest", "data_version", "member", "started"]
        if self.run.has_model():  # Its card has the earlier recipe's sampling settings.
            fixed_keys.append("recipe")
        fixed = {key: getattr(stored, key) for key in fixed_keys}
        return record.model_copy(update=fixed | {"competes": record.competes or stored.competes})

    def save_record(self, record: RunRecord) -> None:
        """Store `record`. A new branch also pins its checkpoint and copies the earlier history."""
        branch = self.get_pending_branch()
        if branch:
            branch.find_checkpoint().pin_for_branch(self.run.name)
        self.run.save_record(record)
        if branch:
            self.run.save_history(branch.read_history())

    def get_pending_branch(self) -> Branch | None:
        """Return `branch` if the run has no weights of its own yet, and so needs its checkpoint."""
        if self.branch is None or self.run.has_model() or self.run.get_checkpoint_step():
            return None
        return self.branch

    def prepare_checkpoints(self) -> list[Checkpoint]:
        """Return the checkpoints to resume from, newest first; last is a branch's starting point.

        No worker may be writing. A partial checkpoint is deleted, as it can never become complete.
        """
        checkpoints = []
        for checkpoint in list_checkpoints(self.run.checkpoint_directory):
            state = checkpoint.read_state()
            if state == "complete":
                checkpoints.append(checkpoint)
            elif state == "partial":
                logger.warning(
                    f"Skipping the checkpoint of step {checkpoint.step}: it is incomplete."
                )
                checkpoint.directory.delete()
        if not checkpoints:
            self.run.initial_card_file.delete()
        if self.branch:
            with suppress(InputError):  # The workers fail if they have no other checkpoint.
                checkpoints.append(self.branch.find_checkpoint())
        return checkpoints


def create_sampler(row_groups: Sequence[RowGroup], record: RunRecord) -> GlobalBatchSampler:
    """Return the sampler that gives the batches of `record`'s run."""
    position = record.data_position
    return GlobalBatchSampler(
        row_groups,
        record.recipe.train.batch_size,
        derive_data_seed(record.recipe.seed, record.generation),
        shuffle_rows=record.data_version > 1,
        offset=position.offset if position else 0,
        slicing_batch_size=position.slicing_batch_size if position else None,
    )
