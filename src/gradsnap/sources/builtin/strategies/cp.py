"""`cp`: each rank holds two balanced chunks of every sequence."""

from torch import nn

from gradsnap.sources.builtin.assembly import Blocks
from gradsnap.sources.builtin.backends.span_attention import use_span_attention
from gradsnap.sources.builtin.context import Context, accepts_meta
from gradsnap.sources.builtin.strategies.cp_limits import require_attention_only
from gradsnap.sources.builtin.tasks.layouts import Shapes


@accepts_meta
def cp(model: nn.Module, context: Context) -> nn.Module:
    """The data-parallel strategy that follows averages gradients over context ranks too."""
    context.shared(Shapes).sequence_multiple = 2 * context.sizes["cp"]
    if not context.shared(Blocks).split_by_backend:
        use_span_attention(model, context, "Context parallelism")
        require_attention_only(context)
    return model
