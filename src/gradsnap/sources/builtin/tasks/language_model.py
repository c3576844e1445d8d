"""What causal and masked language models share: rows of tokens, and cross-entropy on some of them."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.reader import Reader
from gradsnap.golden.task_kinds import TASKS
from gradsnap.launch import collective
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.structure import find_blocks, find_prologue, name_of
from gradsnap.plugins import load_plugin
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.data.tensors import read_tensors
from gradsnap.sources.builtin.registry import LAYOUTS
from gradsnap.sources.builtin.tasks import config_lengths as reach
from gradsnap.sources.builtin.tasks.case import CaseSource
from gradsnap.sources.builtin.tasks.huggingface import shrink, source
from gradsnap.sources.builtin.tasks.huggingface.model_task import ModelTask
from gradsnap.sources.builtin.tasks.layouts import Shapes
from gradsnap.sources.builtin.tasks.objective import OwnLoss, short_row
from gradsnap.sources.builtin.tasks.positions import (
    number_positions,
    offset_positions,
    require_positions,
    takes_positions,
)
from gradsnap.sources.builtin.tasks.splitting import FILLER
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker, OutsideVocabulary, check_tokens


def _output_of(model: nn.Module, batch: Batch) -> Any:
    output = model(**{name: value for name, value in batch.items() if name not in ("targets", "positions")})
    return {"logits": output} if isinstance(output, Tensor) else output


def logits_of(model: nn.Module, batch: Batch) -> Tensor:
    return _output_of(model, batch)["logits"]


def cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    wide = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(wide, targets.flatten(), ignore_index=IGNORE, reduction="sum")


@dataclass
class TokenLoss:
    """Logits and targets to the summed loss. A strategy that shards the vocabulary puts its own here."""

    total: Callable[[Tensor, Tensor], Tensor] = cross_entropy_sum
    fused: Callable[[nn.Module, Batch], Tensor] | None = (
        None  # the forward pass too, where it makes no logits
    )


class LanguageModel(ModelTask):
    has_labels = True

    def __init__(self, reader: Reader, case: CaseSource | None, trust_remote_code: bool) -> None:
        super().__init__(reader, case, trust_remote_code)
        self.trims = not (reader.manifest.task.sees_padding and reader.manifest.task.split > 1)

    @abstractmethod
    def label(self, rows: list[Row], maker: BatchMaker) -> list[tuple[list[int], list[int]]]:
        """Each row's input and labels."""

    def make_batches(self, options: BatchOptions) -> Batches:
        manifest = self.reader.manifest
        if options.data is not None and options.data.lower().endswith(".safetensors"):
            return self.by_step(read_tensors(Path(options.data)), options)
        tokenizer = source.load_tokenizer(manifest.task, self.trusted)
        maker = BatchMaker(manifest, self.text_config, tokenizer, options, TASKS[manifest.task.kind].causal)
        return [maker.padded(self.label(rows, maker)) for rows in maker.rows_by_step()]

    def first_inputs(self, options: BatchOptions) -> tuple[nn.Module, Batches]:
        manifest, batches = self.reader.manifest, self.make_batches(options)
        for batch in batches:
            try:
                self.check_batch(batch, options.data or "the built-in batch")
            except OutsideVocabulary as error:
                if options.shrink:
                    raise InputError(
                        f"{error} --shrink cut the vocabulary: keep it with --set vocab_size=N."
                    ) from None
                raise
        torch.manual_seed(options.seed)
        if options.shrink:
            model = shrink.build_shrunk(manifest.task, self.trusted, batches[0])
        else:
            model = (options.load_model or source.load_model)(manifest.task, self.trusted, manifest.warnings)
        self.adopt(model)
        if options.position_offset:
            self.reader.manifest.task.position_offset = options.position_offset
            batches = [number_positions(model, batch, options.position_offset) for batch in batches]
        require_positions(model, batches, reach.position_limit(self.text_config), options.position_offset)
        return model, batches

    def unexercised(self, model: nn.Module, batches: Batches) -> list[str]:
        longest = max(int(batch["attention_mask"].sum(1).max()) for batch in batches)
        entry = self.reader.manifest.task
        offset = entry.position_offset
        return [
            *reach.unreached(self.text_config, longest, offset, takes_positions(model)),
            *super().unexercised(model, batches),
            *reach.auxiliary_losses(entry.config or {}, bool(entry.auxiliary_weight)),
        ]

    def check_objective(self, model: nn.Module, batch: dict[str, Tensor], adopt: bool) -> None:
        manifest, row = self.reader.manifest, short_row(batch, self.targets(batch))
        own = OwnLoss(model, row)
        if adopt:
            manifest.task.auxiliary_weight = own.weight
        if departure := own.departure(self.targets(row), manifest.task.auxiliary_weight):
            manifest.warnings.append(
                f"Given labels, {type(model).__name__} computes another loss than this golden's: {departure}. A loop "
                "that trains on the model's own loss will differ. To record that loss, use --case."
            )

    def require_run(self, context: Context) -> None:
        for axis in ("pp", "cp"):
            if axis in context.axes and self.reader.manifest.task.auxiliary_weight:
                raise CouldNotRun(
                    f"{axis} cannot compute the auxiliary loss, which needs every layer's routing of whole rows. "
                    "Record without it, by --set output_router_logits=false."
                )

    def check_batch(self, batch: dict[str, Tensor], where: str) -> None:
        check_tokens(batch, self.targets(batch), self.text_config["vocab_size"], where)

    def unpadded(self, batch: dict[str, Tensor]) -> Batches:
        rows = [(row.pop("attention_mask").bool(), row) for row in super().unpadded(batch)]
        return [{name: values[real] for name, values in row.items()} for real, row in rows]

    def describe_modules(self, model: Any, batch: dict[str, Tensor]) -> None:
        manifest, (prefix, blocks) = self.reader.manifest, find_blocks(model)
        # An encoder adds positions and rescales in a module around its word embedding.
        first = getattr(model.base_model, "embeddings", None) or model.get_input_embeddings()
        manifest.boundaries = [name_of(model, first), *(f"{prefix}.{index}" for index in range(len(blocks)))]
        manifest.prologue = find_prologue(model, batch["input_ids"][:1])

    def activation_elements(self) -> int:
        manifest, config = self.reader.manifest, self.text_config
        rows, width = manifest.tensors["batch/input_ids"].shape
        per_layer = 40 * config.get("hidden_size", 1024) + 3 * width * config.get("num_attention_heads", 16)
        return rows * width * (len(manifest.boundaries) * per_layer + 4 * config["vocab_size"])

    def fp8_part(self, model: nn.Module) -> nn.Module:
        return find_blocks(model)[1]  # the embedding and the head stay out of FP8

    def sums_over_rows(self, parameter: str) -> bool:
        manifest, module = self.reader.manifest, parameter.rpartition(".")[0]
        return module in manifest.prologue or len(manifest.parameter_shape(parameter)) < 2

    def microbatches(self, step: int, context: Context) -> list[Batch]:
        name, tokens = context.run.layout, self.layout(step)
        layout = load_plugin("layouts", LAYOUTS.get(name, name))
        context.shared(Shapes).whole_width = not self.trims

        def lay_out() -> list[Batch]:
            batches = []
            for rows in self.row_groups(step, context):
                batch = self.select(step, rows)
                batch |= {"targets": self.targets(batch), "positions": tokens.positions(rows)}
                del batch["labels"]
                batch.pop("position_ids", None)  # layouts count from 0, and the offset is added after them
                laid_out = layout(batch, context)
                batches += laid_out if isinstance(laid_out, list) else [laid_out]
            if not batches or not all(
                isinstance(b, dict) and {"targets", "positions"} <= b.keys() for b in batches
            ):
                raise CouldNotRun(
                    f"The layout {name} must return a dict that holds 'targets' and 'positions', or a list of them."
                )
            return batches

        batches = collective.fail_together(lay_out)
        last = batches[-1]
        idle = {
            "targets": torch.full_like(last["targets"], IGNORE),
            "positions": torch.full_like(last["positions"], FILLER),
        }
        batches += [last | idle] * (max(collective.gather(len(batches))) - len(batches))
        batches = [
            {name: v.to(context.device) if isinstance(v, Tensor) else v for name, v in batch.items()}
            for batch in batches
        ]
        for prepare in context.shared(Shapes).prepare:
            batches = collective.fail_together(lambda: [*map(prepare, batches)])  # noqa: B023
        if offset := self.reader.manifest.task.position_offset:
            stored = self.reader.tensor(key_of("batch", "position_ids", step))
            batches = [offset_positions(batch, offset, stored, context) for batch in batches]
        return batches

    def forward(self, model: nn.Module, batch: Batch, context: Context) -> tuple[Tensor, Tensor | None]:
        if fused := context.shared(TokenLoss).fused:
            return fused(model, batch), None
        output, targets = _output_of(model, batch), batch["targets"]
        loss = context.shared(TokenLoss).total(output["logits"], targets)
        if weight := self.reader.manifest.task.auxiliary_weight:
            if not isinstance(output.get("aux_loss"), Tensor):
                raise CouldNotRun(
                    "The golden's loss has an auxiliary term, and under this strategy and backend the model returns "
                    "no aux_loss. Record without it, by --set output_router_logits=false."
                )
            # As in the model's own mean loss, which counts once for each target.
            loss = loss + output["aux_loss"].to(loss.dtype) * (targets != IGNORE).sum() * weight
        return loss, output["logits"]
