"""Write what a golden is computed from: weights, buffers and batches."""

import copy
import dataclasses
import functools
import re
from pathlib import Path

import torch
from torch import nn

from gradsnap.errors import InputError
from gradsnap.frameworks.walking import named_parameters
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import BufferEntry, Manifest, ParameterEntry, TaskEntry
from gradsnap.golden.optimizers import settle
from gradsnap.golden.reader import Reader
from gradsnap.golden.task_kinds import TASKS
from gradsnap.golden.writer import Writer
from gradsnap.hub.locate import locate
from gradsnap.observe.snapshot.buffers import as_real
from gradsnap.sources.builtin.data.tensors import holds_only_text
from gradsnap.sources.builtin.own_optimizer import case_optimizer
from gradsnap.sources.builtin.recording import deferring
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.recording.storing import InputStore
from gradsnap.sources.builtin.tasks.huggingface import adapters
from gradsnap.sources.builtin.tasks.huggingface import source as hf_source
from gradsnap.sources.builtin.tasks.opening import open_reader
from gradsnap.sources.builtin.tasks.task import Batches, BatchOptions, Task, open_task


def write_inputs(request: Request, folder: Path) -> Manifest:
    torch.manual_seed(request.seed)
    adapter = request.model if adapters.is_adapter(request.model) else request.lora
    request = _on_base_model(request) if adapter else request
    if request.from_golden:
        task, model, batches = _from_golden(request, folder)
    else:
        task, model, batches = _from_source(request, folder, may_defer=not adapter)
    if adapter:
        adapters.add_adapter(model, task.reader.manifest.task, adapter, request.shrink)
    manifest = task.reader.manifest
    manifest.sketched = bool(request.sketch)
    if request.overrides or not manifest.task.num_targets:  # --set may turn a mean into a sum
        manifest.task.num_targets = [task.count(batch, 1) for batch in batches]
    if request.steps is not None or manifest.optimizer is not None:
        has_own = case_optimizer(task) is not None
        manifest.optimizer = settle(manifest.optimizer, request.optimizer, len(batches), has_own)
    elif request.optimizer:
        raise InputError("Optimizer settings need --steps. Add it, or drop them.")
    _choose_split(request, manifest.task)
    # A golden that is recorded again keeps its objective, unless --set changes the model's.
    changed = any(re.search("aux|router|loss", name) for name in request.overrides)
    task.check_objective(model, batches[0], adopt=not request.from_golden or changed)
    task.describe_modules(model, batches[0])
    manifest.unexercised += task.unexercised(model, batches)
    writer = Writer(folder, manifest)
    store = InputStore(request, writer)
    for (name, *aliases), parameter in named_parameters(model):
        manifest.parameters[name] = ParameterEntry(
            "recorded" if parameter.requires_grad else "frozen", aliases
        )
        deferred = deferring.deferred_of(parameter)
        if deferred and deferred.seeded:
            store.add_seeded_weight(name, parameter, deferred.seeded)
            continue
        values = deferred.fetch(deferring.CPU) if deferred else parameter
        if not values.is_floating_point() or not values.isfinite().all():
            raise InputError(f"The weight '{name}' is not finite real numbers. Check the model.")
        store.add_weight(name, values.float())
    store.end_weights()
    persistent = model.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers():
        if buffer.is_complex() and name not in persistent:  # a rotary table, which the model computes again
            continue
        manifest.buffers[name] = BufferEntry(name in persistent)
        writer.add("inputs", key_of("buffer", name), as_real(buffer))
    for step, batch in enumerate(batches, 1):
        for name, values in batch.items():
            store.add_batch(key_of("batch", name, step), values)
    writer.flush()
    return manifest


def _on_base_model(request: Request) -> Request:
    if request.link_weights:
        raise InputError("An adapter's golden holds its weights. Drop --link-weights.")
    if request.model is None or not adapters.is_adapter(request.model):
        return request
    if request.lora is not None:
        raise InputError(f"{request.model} holds an adapter already. Drop --lora.")
    base, revision, head = adapters.base_of(request.model)
    return dataclasses.replace(
        request, model=base, revision=request.revision or revision, overrides=head | request.overrides
    )


def _choose_split(request: Request, entry: TaskEntry) -> None:
    """`entry` has the split of the golden that it came from, which is kept if it matters."""
    kept = entry.split if entry.split > 1 and (entry.rows_interact or entry.sees_padding) else request.nproc
    entry.split = request.split or kept
    if entry.split % request.nproc:
        raise InputError(
            f"{request.nproc} ranks cannot share {entry.split} parts. Give --split a multiple of --nproc."
        )
    entry.sees_padding = True  # until it has been tried, so that the parts keep the batch's width


def _from_source(request: Request, folder: Path, may_defer: bool) -> tuple[Task, nn.Module, Batches]:
    entry, notes = TaskEntry("case", []), list[str]()
    if request.model is not None:
        entry = hf_source.describe_model(
            request.model,
            request.revision,
            request.overrides,
            request.trust_remote_code,
            request.shrink,
            notes,
        )
        if request.position_offset or (request.data and holds_only_text(Path(request.data))):
            hf_source.prefer_text(entry)
    task = open_task(Reader(folder, Manifest(entry, warnings=notes)), request.case, request.trust_remote_code)
    options = BatchOptions(
        request.steps or 1,
        request.seed,
        request.data,
        request.rows,
        request.max_length,
        request.column,
        request.position_offset or 0,
        request.shrink,
        functools.partial(deferring.load_model, request) if may_defer else None,
    )
    return task, *task.first_inputs(options)


def _from_golden(request: Request, out: Path) -> tuple[Task, nn.Module, Batches]:
    assert request.from_golden is not None
    folder, old = locate(request.from_golden)
    reader = open_reader(folder, old, request.trust_remote_code)
    steps = request.steps or old.steps
    if steps > old.steps:
        raise InputError(
            f"{request.from_golden} holds {old.steps} batches, too few for {steps} steps. Use --model."
        )
    if not TASKS[old.task.kind].from_case and request.case is not None:
        raise InputError(f"{request.from_golden} was not recorded from a case. Drop --case.")
    task = dataclasses.replace(copy.deepcopy(old.task), num_targets=old.task.num_targets[:steps])
    if request.overrides:
        if not old.task.config:
            raise InputError("--set changes a Hugging Face config, and this golden has none. Drop it.")
        hf_source.configure(task, request.overrides, request.trust_remote_code, request.from_golden)
        reader = Reader(folder, dataclasses.replace(old, task=task, digest=""), reader.linked_folder)
    source = open_task(reader, request.case, request.trust_remote_code)
    model = source.build(torch.float32, "eager")
    deferring.load_from_golden(model, reader, request)
    batches = [source.stored_batch(step) for step in range(1, steps + 1)]
    for batch in batches:
        source.check_batch(batch, request.from_golden)
    new = Reader(out, Manifest(task, optimizer=old.optimizer))
    return open_task(new, request.case, request.trust_remote_code), model, batches
