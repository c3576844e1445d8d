"""Write what a golden is computed from: weights, buffers and batches."""

import copy
import dataclasses
from pathlib import Path

import torch
from torch import Tensor, nn

from gradsnap.errors import InputError
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import BufferEntry, Manifest, OptimizerSettings, ParameterEntry, TaskEntry
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer
from gradsnap.hub.locate import locate
from gradsnap.recording.request import Request
from gradsnap.snapshot.loading import allocate, load_weights
from gradsnap.snapshot.wrappers import named_parameters
from gradsnap.tasks.case import case_batches, count_terms, load_case, new_model
from gradsnap.tasks.huggingface import source as hf_source
from gradsnap.tasks.opening import open_reader
from gradsnap.tasks.structure import find_boundaries, find_prologue
from gradsnap.tasks.task import open_task
from gradsnap.tasks.token_batches import IGNORE, BatchMaker, check_batch, targets_of

Batches = list[dict[str, Tensor]]


def write_inputs(request: Request, folder: Path) -> Manifest:
    torch.manual_seed(request.seed)
    source = _from_golden if request.from_golden else _from_model if request.model else _from_case
    manifest, model, batches = source(request)
    if request.link_weights and not manifest.task.revision:
        raise InputError("--link-weights needs a model from the Hub, to pin its revision. Drop it.")
    if request.steps is not None or manifest.optimizer is not None:
        manifest.optimizer = dataclasses.replace(
            manifest.optimizer or OptimizerSettings(), **request.optimizer
        )
    elif request.optimizer:
        raise InputError("Optimizer settings need --steps. Add it, or drop them.")
    manifest.boundaries = find_boundaries(model, manifest.is_language_model)
    if manifest.is_language_model:
        manifest.prologue = find_prologue(model, batches[0]["input_ids"][:1])
    writer = Writer(folder, manifest)
    for (name, *aliases), parameter in named_parameters(model):
        if not parameter.is_floating_point() or not parameter.isfinite().all():
            raise InputError(f"The weight '{name}' is not finite real numbers. Check the model.")
        manifest.parameters[name] = ParameterEntry(
            "recorded" if parameter.requires_grad else "frozen", aliases
        )
        writer.add("weights", key_of("weight", name), parameter.float())
    persistent = model.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers():
        manifest.buffers[name] = BufferEntry(name in persistent)
        writer.add("inputs", key_of("buffer", name), buffer)
    for step, batch in enumerate(batches, 1):
        for name, values in batch.items():
            writer.add("inputs", key_of("batch", name, step), values)
    writer.flush()
    return manifest


def _from_model(request: Request) -> tuple[Manifest, nn.Module, Batches]:
    assert request.model is not None
    trusted = request.trust_remote_code
    task = hf_source.describe_model(request.model, request.revision, request.overrides, trusted)
    manifest = Manifest(task)
    tokenizer = hf_source.load_tokenizer(task, trusted)
    maker = BatchMaker(
        task, tokenizer, request.steps or 1, request.rows, request.max_length, request.seed, manifest.warnings
    )
    batches = maker.make(request.data)
    task.num_targets = [int((targets_of(batch, task.kind) != IGNORE).sum()) for batch in batches]
    torch.manual_seed(request.seed)
    model = hf_source.load_model(task, trusted, manifest.warnings)
    task.default_backend = hf_source.default_backend(model, task.config or {})
    return manifest, model, batches


def _from_case(request: Request) -> tuple[Manifest, nn.Module, Batches]:
    case = load_case(request.case)
    batches = case_batches(case, request.steps or 1)
    task = TaskEntry("case", [count_terms(case, batch) for batch in batches])
    task.input_gradients = [name for name, values in batches[0].items() if values.requires_grad]
    torch.manual_seed(request.seed)
    return Manifest(task), new_model(case), batches


def _from_golden(request: Request) -> tuple[Manifest, nn.Module, Batches]:
    assert request.from_golden is not None
    folder, old = locate(request.from_golden)
    reader = open_reader(folder, old, request.trust_remote_code)
    steps = request.steps or old.steps
    if steps > old.steps:
        raise InputError(
            f"{request.from_golden} holds {old.steps} batches, too few for {steps} steps. Use --model."
        )
    if old.is_language_model and request.case is not None:
        raise InputError(f"{request.from_golden} was not recorded from a case. Drop --case.")
    task = dataclasses.replace(copy.deepcopy(old.task), num_targets=old.task.num_targets[:steps])
    if request.overrides:
        if not old.is_language_model:
            raise InputError("--set changes a Hugging Face config, and this golden has none. Drop it.")
        hf_source.configure(task, request.overrides, request.trust_remote_code, request.from_golden)
        reader = Reader(folder, dataclasses.replace(old, task=task, digest=""), reader.linked_folder)
    source = open_task(reader, request.case, request.trust_remote_code)
    model = source.build(torch.float32, "eager")
    allocate(model, torch.device("cpu"))
    load_weights(model, reader)
    batches = [source.stored_batch(step) for step in range(1, steps + 1)]
    for batch in batches if old.is_language_model else ():
        check_batch(batch, task, request.from_golden)
    return Manifest(task, optimizer=old.optimizer), model, batches
