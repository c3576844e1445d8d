"""Strategies for one rank, each of which spoils what a backend has built."""

from gradsnap.sources.builtin.tasks.layouts import Shapes


def norm_backward_scaled(model, context):
    def spoil(module, arguments, output):
        output.register_hook(lambda gradient: gradient * 1.01)

    model.model.layers[2].input_layernorm.register_forward_hook(spoil)
    return model


def documents_joined(model, context):
    def join(batch):
        spans = batch["spans"]
        spans.sequence, spans.max_length = spans.sequence // 2, 2 * spans.max_length
        return batch

    context.shared(Shapes).prepare.append(join)
    return model


def one_product_doubled(model, context):
    model.model.layers[1].mlp.down_proj.weight.register_hook(lambda gradient: 2 * gradient)
    return model
