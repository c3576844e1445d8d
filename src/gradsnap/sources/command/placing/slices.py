"""Guess which slice of the golden's tensor each plain parameter is, as under tensor parallelism written by hand."""

from dataclasses import dataclass

from gradsnap.sources.command.placing.inventory import Own
from gradsnap.sources.command.placing.survey import Names, Survey


@dataclass
class Cut:
    """Each rank holds one of `size` chunks along `dim`, once the golden's slices are in `order` and padded."""

    dim: int
    size: int
    chunks: dict[int, int]  # by rank
    padded: bool = False
    order: tuple[int, ...] | None = None


def find_cuts(survey: Survey, names: Names) -> dict[Own, Cut | None]:
    """For each parameter that has not the golden's shape. None where no cut would give it its own."""
    holders: dict[tuple[str, int], list[Own]] = {}
    for own, name in names.items():
        if survey.could_be(own, name) and (dims := survey.cut_dimensions(own, name)):
            holders.setdefault((name, dims[0]), []).append(own)
    # Only a vocabulary may be padded. Zeros would also make a wider hidden layer pass for the golden's.
    embeddings = (name for own, name in names.items() if own.is_embedding and survey.could_be(own, name))
    vocabularies = {survey.manifest.parameter_shape(name)[0] for name in embeddings}
    cuts = {key: cut for key, held in holders.items() if (cut := _by_values(survey, *key, held))}
    # Matrices come first, since a bias that starts at zero can only follow them.
    for name, dim in sorted(
        holders.keys() - cuts.keys(), key=lambda key: (len(holders[key][0].shape) < 2, key)
    ):
        may_pad = dim == 0 and survey.manifest.parameter_shape(name)[0] in vocabularies
        if cut := _by_ranks(survey, name, dim, holders[name, dim], may_pad, cuts):
            cuts[name, dim] = cut
    return {own: cuts.get(key) for key, held in holders.items() for own in held}


def _chunk(length: int, size: int, number: int) -> range:
    """As `torch.chunk` cuts."""
    step = -(-length // size)
    return range(length)[number * step : (number + 1) * step]


def _by_values(survey: Survey, name: str, dim: int, held: list[Own]) -> Cut | None:
    """If the ranks hold each of the golden's slices, in any order. That finds the shards of fused matrices too."""
    slices: dict[int, tuple[int, ...]] = {}
    for own in held:
        if len(own.shape) < 2 or (prints := survey.prints(own, name)) is None:
            return None
        places = {value: at for at, value in enumerate(prints[1][dim].tolist())}
        slices[survey.rank_of[own]] = tuple(places.get(value, -1) for value in prints[0][dim].tolist())
    shards, length = sorted(set(slices.values())), survey.manifest.parameter_shape(name)[dim]
    order = [at for shard in shards for at in shard]
    lengths = [len(_chunk(length, len(shards), number)) for number in range(len(shards))]
    if sorted(order) != list(range(length)) or list(map(len, shards)) != lengths:
        return None
    chunks = {rank: shards.index(shard) for rank, shard in slices.items()}
    return Cut(dim, len(shards), chunks, order=None if order == sorted(order) else tuple(order))


def _by_ranks(
    survey: Survey, name: str, dim: int, held: list[Own], may_pad: bool, others: dict[tuple[str, int], Cut]
) -> Cut | None:
    """Along the axis of ranks on which shards differ and replicas agree, or else as other parameters are cut."""
    length, ranks = survey.manifest.parameter_shape(name)[dim], [survey.rank_of[own] for own in held]
    module, options = name.rpartition(".")[0], list[tuple[tuple[int, ...], Cut]]()
    for (other, other_dim), cut in others.items():
        is_sibling = (
            other.rpartition(".")[0] == module and other_dim == dim and cut.chunks.keys() == set(ranks)
        )
        if is_sibling and survey.manifest.parameter_shape(other)[dim] == length:
            options.append(((len(others) + 1,), cut))
    for axis in survey.axes:
        chunks = {rank: axis.index(rank) for rank in ranks}
        alike = sum(cut.chunks == chunks for cut in others.values())
        options.append(((alike, survey.is_group(axis), -axis.stride), Cut(dim, axis.size, chunks)))
        if may_pad:
            options.append((options[-1][0], Cut(dim, axis.size, chunks, padded=True)))

    def evidence(hints: tuple[int, ...], cut: Cut) -> tuple[int, ...]:
        equal = sum(agrees(survey, own, name, cut) for own in held)
        versions = len({(cut.chunks[survey.rank_of[own]], own.digest) for own in held})
        return equal == len(held), -versions, not cut.padded, *hints

    fitting = [option for option in options if _fits(survey, option[1], held, length)]
    return max(fitting, key=lambda option: evidence(*option))[1] if fitting else None


def _fits(survey: Survey, cut: Cut, held: list[Own], length: int) -> bool:
    if len(set(cut.chunks.values())) < cut.size:
        return False
    lengths = [own.shape[cut.dim] for own in held]
    if cut.padded:
        return len(set(lengths)) == 1 and lengths[0] * cut.size > length
    return lengths == [len(_chunk(length, cut.size, cut.chunks[survey.rank_of[own]])) for own in held]


def agrees(survey: Survey, own: Own, name: str, cut: Cut) -> bool:
    """Whether it has the golden's values, if it is cut so."""
    if (prints := survey.prints(own, name)) is None:
        return False
    mine, golden = prints[0][cut.dim], prints[1][cut.dim]
    if cut.order is not None:
        golden = golden[list(cut.order)]
    length = len(mine) * cut.size if cut.padded else len(golden)
    chunk = _chunk(length, cut.size, cut.chunks[survey.rank_of[own]])
    expected = golden[chunk.start : chunk.stop]
    return bool((mine[: len(expected)] == expected).all())
