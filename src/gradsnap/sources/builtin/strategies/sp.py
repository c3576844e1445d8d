"""What `sp` adds to `tp`: between its matrix products, a block holds only a part of the sequence."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gradsnap.errors import CouldNotRun
from gradsnap.launch.tensor_parallel import gather, scatter
from gradsnap.sources.builtin.context import Context


def _change_input(module: nn.Module, change: Callable[[Tensor], Any]) -> None:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (change(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": change(kwargs["hidden_states"])}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def split_sequence(blocks: nn.ModuleList, mesh: DeviceMesh, context: Context) -> None:
    """Only the blocks see a part: the model around them builds its masks from whole sequences."""
    stage = context.stage_layers(len(blocks))

    def scatter_sequence(hidden: Tensor) -> Tensor:
        if context.batch is not None and hidden.shape[:-1] != context.batch["positions"].shape[:-1]:
            raise CouldNotRun(
                f"sp splits hidden states of rows × tokens × features, and {type(blocks[stage[0]]).__name__} takes "
                f"them as {list(hidden.shape)}. Use --strategy tp."
            )
        return scatter(hidden, mesh, 1)

    _change_input(blocks[stage[0]], scatter_sequence)

    def gather_output(module: nn.Module, args: Any, output: Any) -> Any:
        return (
            gather(output, mesh, 1)
            if isinstance(output, Tensor)
            else (gather(output[0], mesh, 1), *output[1:])
        )

    blocks[stage[-1]].register_forward_hook(gather_output)


def split_sequence_in_block(block: nn.Module, column_linears: list[str], mesh: DeviceMesh) -> list[str]:
    """Gather the sequence for each column split. Returns the parameters whose gradients are now partial."""
    owners = {name.rpartition(".")[0] for name in column_linears}

    def gather_sequence(hidden: Tensor) -> Tensor:
        if hidden.ndim != 3:
            raise CouldNotRun(
                f"sp gathers each row's sequence, and {type(block).__name__} flattens its rows before a split "
                "layer. Use --strategy tp."
            )
        return gather(hidden, mesh, 1)

    for owner in owners:
        _change_input(block.get_submodule(owner), gather_sequence)
    return [
        name
        for name, parameter in block.named_parameters()
        if not isinstance(parameter, DTensor) and not name.startswith(tuple(f"{owner}." for owner in owners))
    ]
