"""`cp`: each rank holds two balanced chunks of every sequence."""

from torch import nn

from gradsnap.backends.span_attention import use_span_attention
from gradsnap.replay.building import Blocks
from gradsnap.run.context import Context, accepts_meta
from gradsnap.strategies.cp_limits import require_attention_only
from gradsnap.tasks.layouts import Shapes


@accepts_meta
def cp(model: nn.Module, context: Context) -> nn.Module:
    """The data-parallel strategy that follows averages gradients over context ranks too."""
    context.shared(Shapes).sequence_multiple = 2 * context.sizes["cp"]
    if not context.shared(Blocks).split_by_backend:
        use_span_attention(model, context, "Context parallelism")
        require_attention_only(context)
    return model
