"""What the tasks beyond language models share: rows with `labels`, scored by the model's own loss."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gradsnap.errors import CouldNotRun, InputError
from gradsnap.golden.keys import key_of
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.structure import evaluating, lists_in_running_order
from gradsnap.sources.builtin.context import Batch, Context
from gradsnap.sources.builtin.data.tensors import read_inputs
from gradsnap.sources.builtin.registry import BACKEND_NAMES, STRATEGIES, backend_named
from gradsnap.sources.builtin.tasks import config_lengths as reach
from gradsnap.sources.builtin.tasks.huggingface import shrink, source
from gradsnap.sources.builtin.tasks.huggingface.config import settings
from gradsnap.sources.builtin.tasks.huggingface.empty_model import classes_of
from gradsnap.sources.builtin.tasks.huggingface.model_task import ModelTask
from gradsnap.sources.builtin.tasks.objective import OwnLoss
from gradsnap.sources.builtin.tasks.splitting import FILLER
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker

_MODEL_AXES = ("tp", "cp", "pp", "ep")
_VOCABULARIES = ("vocab_size", "src_vocab_size", "tgt_vocab_size", "decoder_vocab_size")


class Labelled(ModelTask):
    """By default each row has one label, and one output."""

    reads_text = False  # whether --data may be text, and not only tensors
    sequences: tuple[str, ...] = ("input_ids", "attention_mask", "token_type_ids")  # padded as the mask says

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        return 3 if named else None

    @abstractmethod
    def built_in(self, model: Any, options: BatchOptions) -> Batches: ...

    def first_inputs(self, options: BatchOptions) -> tuple[nn.Module, Batches]:
        manifest, kind = self.reader.manifest, self.reader.manifest.task.kind
        if options.position_offset:
            raise InputError(f"--position-offset is for language models, and the task is {kind}. Drop it.")
        given = self._read(options)
        torch.manual_seed(options.seed)
        if options.shrink:
            model = shrink.build_small(manifest.task, self.trusted)
        else:
            model = source.load_model(manifest.task, self.trusted, manifest.warnings)
        self.adopt(model)
        try:
            with evaluating(model):
                batches = self.completed(model, given) if given else self.built_in(model, options)
            for batch in batches:
                self.check_batch(batch, options.data or "the built-in batch")
            self._try(model, {name: values[:2] for name, values in batches[0].items()}, options.shrink)
            if given:
                for batch in batches:
                    self._try(model, batch, backward=False)
        except (InputError, CouldNotRun):
            raise
        except Exception as error:
            raise shrink.no_step(manifest.task, error, options.shrink, options.data) from None
        return model, batches

    def _read(self, options: BatchOptions) -> Batches | None:
        data, manifest = options.data, self.reader.manifest
        if data is None or (self.reads_text and not data.lower().endswith(".safetensors")):
            return None
        if not data.lower().endswith(".safetensors"):
            raise InputError(
                f"For {manifest.task.kind}, --data is a .safetensors file of the model's arguments and 'labels', "
                f"and {data} is not. Save what your collator returns, or drop --data."
            )
        tensors, manifest.task.flattened = read_inputs(Path(data))
        return self.by_step(tensors, options)

    def completed(self, model: Any, batches: Batches) -> Batches:
        """The user's batches, with what the task stores besides."""
        return batches

    def _try(self, model: Any, rows: dict[str, Tensor], backward: bool) -> None:
        with evaluating(model), torch.set_grad_enabled(backward):
            output = model(**self.arguments(rows))
            if output.get("loss") is None or output["loss"].numel() != 1:
                raise ValueError("given labels, it returns no single loss")
            if self.has_labels and output["logits"].shape[:-1] != rows["labels"].shape:
                raise ValueError(
                    f"its logits, of shape {list(output['logits'].shape)}, do not fit the labels"
                )
            if backward:
                output["loss"].backward()
                model.zero_grad()

    def maker(self, options: BatchOptions, causal: bool = False, tokenized: bool = True) -> BatchMaker:
        """Its random tokens are in every vocabulary of the model's text, and special in none of its parts."""
        manifest, text = self.reader.manifest, self.text_config
        config = manifest.task.config or {}
        parts = [text, *(config.get(side) or {} for side in ("encoder", "decoder"))]
        parts = [part.get("text_config") or part for part in parts]
        sizes = [part[name] for part in parts for name in _VOCABULARIES if part.get(name)]
        special = [
            token
            for name, value in settings(config)
            if name.endswith(("token_id", "token_index", "patch_id"))
            for token in (value if isinstance(value, list) else [value])
        ]
        fields = text | {"vocab_size": min(sizes, default=256), "any_token_id": special}
        # Without a token of its own, padding must still not look like the place of an image.
        pads = (
            config.get("pad_token_id"),
            text.get("pad_token_id"),
            min({*range(len(special) + 1)} - {*special}),
        )
        fields["pad_token_id"] = next(
            pad for pad in pads if pad is not None and 0 <= pad < fields["vocab_size"]
        )
        tokenizer = source.load_tokenizer(manifest.task, self.trusted) if tokenized else None
        return BatchMaker(manifest, fields, tokenizer, options, causal)

    def require_run(self, context: Context) -> None:
        run, kind = context.run, self.reader.manifest.task.kind
        splitting = [n for n in context.axes if n in STRATEGIES and STRATEGIES[n].axes[0] in _MODEL_AXES]
        if splitting:
            refused, instead = (
                splitting[0],
                "ddp, fsdp2 or another data-parallel strategy, or plug in your own",
            )
        elif run.layout != "padded":
            refused, instead = f"The layout {run.layout}", "the padded layout"
        elif run.backend in BACKEND_NAMES and not backend_named(run.backend).attention:
            refused, instead = f"The backend {run.backend}", "eager, sdpa, flex or flash"
        else:
            return
        model_type = (self.reader.manifest.task.config or {})["model_type"]
        if kind == "image_text" and any(classes_of("causal_lm", model_type).values()):
            instead += """. To record the text alone, add --set 'architectures=["ForCausalLM"]'"""
        raise CouldNotRun(
            f"{refused} is for causal and masked language models, and this golden's task is {kind}. Use {instead}."
        )

    def arguments(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        flattened = self.reader.manifest.task.flattened
        return {name: values.flatten(0, 1) if name in flattened else values for name, values in batch.items()}

    def lengths(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """For each input that is padded on the right, how much of each row is real."""
        mask = batch.get("attention_mask")
        if mask is None or mask.ndim != 2 or (mask[:, 1:] > mask[:, :-1]).any():
            return {}
        padded = (name for name in self.sequences if name in batch)
        return {name: mask.sum(1).long() for name in padded if batch[name].shape[:2] == mask.shape}

    def unpadded(self, batch: dict[str, Tensor]) -> Batches:
        rows = super().unpadded(batch)
        for name, lengths in self.lengths(batch).items():
            for row, length in zip(rows, lengths, strict=True):
                row[name] = row[name][:length]
        return [{n: v for n, v in row.items() if n != "attention_mask" or not v.all()} for row in rows]

    def microbatches(self, step: int, context: Context) -> list[Batch]:
        batches, layout = [], self.layout(step)
        # Under autocast, inputs stay as wide as the weights.
        dtype = context.weight_dtype if context.needs.autocast else context.compute_dtype
        for rows in self.row_groups(step, context):
            inputs = self.select(step, rows)
            count = 0.0 if rows == [FILLER] else self.count(inputs, step)
            if self.trims:
                for name, lengths in self.lengths(inputs).items():
                    inputs[name] = inputs[name][:, : lengths.max()].contiguous()
            inputs = {
                name: values.to(context.device, dtype if values.is_floating_point() else None)
                for name, values in self.arguments(inputs).items()
            }
            batches.append({"inputs": inputs, "count": count, "positions": layout.positions(rows)})
        return batches

    def forward(self, model: nn.Module, batch: Batch, context: Context) -> tuple[Tensor, Tensor | None]:
        # Some models write to their labels.
        output = model(**batch["inputs"] | {"labels": batch["inputs"]["labels"].clone()})
        loss, logits, positions = output["loss"].reshape(()), output["logits"], batch["positions"]
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if positions.ndim == 3:  # of tokens, where padding may have been cut or added
            width = min(positions.shape[1], logits.shape[1])
            batch["positions"], logits = positions[:, :width], logits[:, :width]
        return (loss * batch["count"] if batch["count"] else loss.nan_to_num() * 0), logits

    def describe_modules(self, model: Any, batch: dict[str, Tensor]) -> None:
        rows = self.arguments({name: values[:2] for name, values in batch.items()})
        with evaluating(model):
            lists = lists_in_running_order(model, rows)
        # Outputs by token are laid out like the last list's, and a tower's or an encoder's are not.
        lists = lists[-1:] if self.by_token else lists
        names = [f"{prefix}.{index}" for prefix, blocks in lists for index in range(len(blocks))]
        if names:
            self.reader.manifest.boundaries = names
        else:
            super().describe_modules(model, batch)

    @property
    def by_token(self) -> bool:
        return self.has_labels

    def unexercised(self, model: nn.Module, batches: Batches) -> list[str]:
        rows = [batch for batch in batches if "input_ids" in batch]
        longest = max((batch["input_ids"].shape[1] for batch in rows), default=None)
        windows = [] if longest is None else reach.uncrossed(self.text_config, longest)
        entry = self.reader.manifest.task
        # A classifier's own loss has no such term.
        recorded = "classification" in entry.kind or self.text_config.get("output_router_logits") is not False
        return [
            *windows,
            *super().unexercised(model, batches),
            *reach.auxiliary_losses(entry.config or {}, recorded),
        ]

    def activation_elements(self) -> int:
        """An image's or a sound's values grow about a thousandfold on their way through a tower."""
        manifest = self.reader.manifest
        sizes = [torch.Size(manifest.tensors[key].shape).numel() for key in manifest.keys("batch", step=1)]
        tokens = torch.Size(manifest.tensors[key_of("batch", "labels")].shape).numel()
        return 1000 * max(sizes) + tokens * (4 * self.text_config.get("vocab_size", 0) + 500_000)


class TokenLabelled(Labelled):
    """Each of some tokens has a label, and the loss is a mean over those."""

    has_labels = True
    sequences = (*Labelled.sequences, "labels")

    def check_objective(self, model: nn.Module, batch: dict[str, Tensor], adopt: bool) -> None:
        most = (self.targets(batch) != IGNORE).sum(1).argsort(descending=True, stable=True)[:2]
        rows = {name: values[most] for name, values in batch.items()}
        own = OwnLoss(model, self.arguments(rows))
        if departure := own.departure(self.targets(rows), own.weight):
            self.reader.manifest.warnings.append(
                f"The golden has {type(model).__name__}'s own loss, which is not the usual one: {departure}."
            )

    def completed(self, model: Any, batches: Batches) -> Batches:
        return [{"attention_mask": torch.ones_like(batch["labels"])} | batch for batch in batches]

    def check_batch(self, batch: dict[str, Tensor], where: str) -> None:
        if batch["labels"].ndim != 2 or batch["labels"].is_floating_point():
            raise InputError(f"In {where}, labels must be whole numbers, batch × sequence. Correct them.")
        if not self.count(batch, 1):
            raise InputError(
                f"There are no targets in {where}, so there is no loss. Give some labels that are not -100."
            )
