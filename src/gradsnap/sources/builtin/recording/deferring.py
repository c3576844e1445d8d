"""The model of a new golden, without its blocks' matrices in memory, where they are seeded or linked."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils._pytree import tree_map_only

from gradsnap.errors import InputError
from gradsnap.frameworks.walking import named_parameters
from gradsnap.golden.derived import derive_rows, draw_rows
from gradsnap.golden.keys import key_of
from gradsnap.golden.manifest import Seeded, TaskEntry
from gradsnap.golden.reader import Reader
from gradsnap.observe.snapshot.loading import allocate, load_weights
from gradsnap.observe.structure import find_blocks
from gradsnap.sources.builtin.recording.linking import Checkpoint
from gradsnap.sources.builtin.recording.request import Request
from gradsnap.sources.builtin.recording.storing import MOST_SMALL_ELEMENTS, drawing_device, seeded_like
from gradsnap.sources.builtin.tasks.huggingface import source
from gradsnap.sources.builtin.tasks.huggingface.empty_model import from_config
from gradsnap.sources.builtin.tasks.placeholders import (
    PlaceholderWatch,
    owned_by_blocks,
    placeholder,
    swapped,
)

CPU = torch.device("cpu")


class Deferred(NamedTuple):
    fetch: Callable[[torch.device], Tensor]  # in fp32, on that device or the CPU
    seeded: Seeded | None = None


def deferred_of(parameter: nn.Parameter) -> Deferred | None:
    return vars(parameter).get("deferred")


def load_model(request: Request, task: TaskEntry, trusted: bool, notes: list[str]) -> nn.Module:
    """As `source.load_model`, which is what serves where the weights have to be seen all together."""
    model, has_weights = None, source.has_weights(task)
    if has_weights and request.link_weights:
        model = _linked(task, trusted)
    elif not has_weights and request.sketch:
        model = _seeded(task, trusted, request.seed)
        notes.append(source.RANDOM_WEIGHTS)
    if model is None:
        return source.load_model(task, trusted, notes)
    _make_runnable(model, drawing_device(request))
    return model


def load_from_golden(model: nn.Module, reader: Reader, request: Request) -> None:
    """Give a model on the meta device the golden's weights."""
    manifest, inside, deferred = reader.manifest, owned_by_blocks(model), dict[int, None]()
    for (name, *_), parameter in named_parameters(model):
        key, entry = key_of("weight", name), manifest.tensors.get(key_of("weight", name))
        if id(parameter) in inside and entry and entry.is_derived and entry.shape == list(parameter.shape):
            other = nn.Parameter(placeholder(parameter.shape, torch.float32, CPU), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, other)
            fetch = functools.partial(_derived, reader, key)
            vars(parameter)["deferred"] = Deferred(fetch, entry.seeded if request.sketch else None)
            deferred[id(parameter)] = None
    with swapped(model, deferred):
        allocate(model, CPU)
        load_weights(model, reader)
    _make_runnable(model, drawing_device(request))


def _derived(reader: Reader, key: str, device: torch.device) -> Tensor:
    entry = reader.manifest.tensors[key]
    return derive_rows(reader.manifest.task, key, entry, 0, entry.rows, device).view(entry.shape)


def _build(
    task: TaskEntry, trusted: bool, only: set[int] | None = None
) -> tuple[nn.Module, PlaceholderWatch, dict[int, nn.Parameter]]:
    """With placeholders for its large matrices, or `only` some. They are numbered as they are registered."""
    watch, made, numbers = PlaceholderWatch(), {}, itertools.count()

    def replace(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        number = next(numbers)
        if parameter is None or watch.watches(parameter) or (only is not None and number not in only):
            return
        if (
            parameter.ndim > 1
            and parameter.numel() > MOST_SMALL_ELEMENTS
            and parameter.dtype == torch.float32
        ):
            parameter.data = placeholder(parameter.shape, parameter.dtype, CPU)
            watch.watch(parameter)
            made[number] = parameter

    try:
        with module_hooks.register_module_parameter_registration_hook(replace), watch:
            return from_config(task, trusted, torch.float32, "eager"), watch, made
    except InputError:
        raise
    except Exception as error:
        raise source.cannot_load(task, error) from None


def _seeded(task: TaskEntry, trusted: bool, seed: int) -> nn.Module:
    """The model's own code is watched as it initialises. A matrix that gets more than plain noise is really made."""
    model, watch, made = _build(task, trusted)
    while any(watch.touched(p) and not watch.draw(p) for p in made.values()) or not all(
        watch.draw(p) for p in model.parameters() if watch.watches(p)
    ):
        model, watch, made = _build(task, trusted, {number for number, p in made.items() if watch.draw(p)})
    for (name, *_), parameter in named_parameters(model):
        if draw := watch.draw(parameter):
            seeded = seeded_like(f"{seed}/{key_of('weight', name)}", draw[1], [draw[0]])
            fetch = functools.partial(draw_rows, seeded, list(parameter.shape), 0, len(parameter))
            vars(parameter)["deferred"] = Deferred(fetch, seeded)
    return source.randomize_vectors(model)


@torch.no_grad()
def _linked(task: TaskEntry, trusted: bool) -> nn.Module | None:
    """If the checkpoint has each weight under the model's name for it, and transformers converts none."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    checkpoint = Checkpoint(task)
    with torch.random.fork_rng(devices=[]):  # `source.load_model` may yet draw what the checkpoint lacks
        built: Any = _build(task, trusted)
    model, watch, _ = built
    if watch.saw_a_read or any(getattr(c, "operations", None) for c in get_model_conversion_mapping(model)):
        return None
    tied: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        forms = (name, name.removeprefix(f"{model.base_model_prefix}."))
        found = next(([form] for form in forms if checkpoint.shape(form) == tensor.shape), [])
        tied.setdefault(id(tensor), (tensor, []))[1].extend(found)
    for tensor, names in tied.values():
        if not names or not all(
            torch.equal(checkpoint.read(names[0]), checkpoint.read(n)) for n in names[1:]
        ):
            return None
        if watch.watches(tensor):
            vars(tensor)["deferred"] = Deferred(functools.partial(_read, checkpoint, names[0]))
        else:
            tensor.copy_(checkpoint.read(names[0]))
    return model.eval()


def _read(checkpoint: Checkpoint, name: str, device: torch.device) -> Tensor:
    return checkpoint.read(name).to(device).float()


def _make_runnable(model: nn.Module, device: torch.device) -> None:
    """For the short trials that precede a recording. They run on the host, but for blocks, which visit `device`."""
    inside = owned_by_blocks(model)
    for parameter in model.parameters():
        if (deferred := deferred_of(parameter)) and id(parameter) not in inside:
            parameter.data = deferred.fetch(device).cpu()
    for block in dict.fromkeys(find_blocks(model)[1]):
        if any(map(deferred_of, block.parameters())):
            block.forward = _visiting(block, block.forward, device)


def _visiting(block: nn.Module, forward: Any, device: torch.device) -> Any:
    @functools.wraps(forward)
    def visit(*args: Any, **kwargs: Any) -> Any:
        moved = {id(buffer): buffer.to(device) for buffer in block.buffers()}
        for parameter in block.parameters():
            # These need no gradient, or the graph would hold on to them.
            values = deferred.fetch(device) if (deferred := deferred_of(parameter)) else parameter
            moved[id(parameter)] = values.to(device)
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        # No trial's backward pass enters a block, so it saves nothing.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
        with swapped(block, moved), forgetting:
            return tree_map_only(Tensor, Tensor.cpu, forward(*args, **kwargs))

    return visit
