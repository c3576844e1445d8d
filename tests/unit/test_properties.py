"""Round trips and parsers, on generated input. Seeded, so that a failure repeats."""

import json
import math
import multiprocessing
import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import LLAMA

from gradsnap.errors import InputError
from gradsnap.golden.manifest import MANIFEST_NAME, Manifest, TaskEntry, digest_of, dump_manifest
from gradsnap.golden.parsing import read_manifest
from gradsnap.golden.reader import Reader
from gradsnap.golden.writer import Writer, entry_for
from gradsnap.hub.locate import locate
from gradsnap.observe.calls import IGNORE
from gradsnap.observe.snapshot.mapping import Mapping, place
from gradsnap.observe.snapshot.pieces import Piece, assemble
from gradsnap.sources.builtin.matrix import InvalidCombination, parse_strategy, strategy_sizes
from gradsnap.sources.builtin.registry import STRATEGIES
from gradsnap.sources.builtin.tasks import layouts
from gradsnap.sources.builtin.tasks.splitting import FILLER, balanced_chunks, pack, rows_of_rank, split_rows

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
small = st.integers(1, 6)
lengths = st.lists(st.integers(1, 20), min_size=1, max_size=8)


@seeded
@given(total=st.integers(1, 40), ranks=st.integers(1, 12), parts=small, equal=st.booleans())
def test_every_row_goes_to_one_micro_batch_and_none_is_empty(total, ranks, parts, equal):
    split = [split_rows(rows_of_rank(total, rank, ranks), parts, equal) for rank in range(ranks)]
    rows = [row for groups in split for group in groups for row in group if row != FILLER]
    assert sorted(rows) == list(range(total))
    for groups in split:
        assert len(groups) == parts and all(groups)
        assert not equal or len(set(map(len, groups))) == 1


@seeded
@given(chunk=small, ranks=small)
def test_context_parallel_chunks_cover_a_sequence_with_even_causal_work(chunk, ranks):
    held = [balanced_chunks(2 * ranks * chunk, rank, ranks) for rank in range(ranks)]
    assert sorted(place for places in held for place in places) == list(range(2 * ranks * chunk))
    assert len(set(map(sum, held))) == 1


@seeded
@given(lengths=lengths, spare=st.integers(0, 40))
def test_packs_keep_the_order_and_the_budget(lengths, spare):
    budget = max(lengths) + spare
    packs = pack(lengths, budget)
    assert [index for members in packs for index in members] == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in members) <= budget for members in packs)


@seeded
@given(lengths=lengths, multiple=small, spare=st.none() | st.integers(0, 40))
def test_unpacking_gives_back_every_token_once(lengths, multiple, spare):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    numbers = torch.arange(mask.numel()).reshape(mask.shape)
    rows = {
        "input_ids": numbers + 1000,
        "attention_mask": mask.long(),
        "targets": (numbers + 2000).where(mask, IGNORE),
        "positions": numbers.where(mask, -1),
    }
    budget = None if spare is None else max(lengths) + multiple + spare
    context = SimpleNamespace(
        run=SimpleNamespace(pack_multiple=multiple, pack_tokens=budget),
        shared=lambda kind: kind(),
    )
    packs = layouts.packed(rows, context)
    joined = {name: torch.cat([batch[name] for batch in packs], 1) for name in packs[0]}
    real = joined["positions"] >= 0
    for name in ("input_ids", "targets", "positions"):
        assert joined[name][real].tolist() == rows[name][mask].tolist()
    assert joined["position_ids"][real].tolist() == [place for length in lengths for place in range(length)]
    assert (joined["targets"][~real] == IGNORE).all()
    assert budget is None or all(batch["input_ids"].numel() <= budget for batch in packs)


@seeded
@given(
    shape=st.lists(small, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.int64]),
    chunk_bytes=st.integers(1, 200),
    ranks=small,
)
def test_each_rank_reads_back_the_rows_that_were_written(tmp_path_factory, shape, dtype, chunk_bytes, ranks):
    folder, manifest = tmp_path_factory.mktemp("shards"), Manifest(TaskEntry("case", [1]))
    values = torch.arange(math.prod(shape)).reshape(shape).to(dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradsnap.golden.writer.CHUNK_BYTES", chunk_bytes)
        writer = Writer(folder, manifest)
        writer.add("inputs", "batch/x", values)
        writer.flush()
    reader, rows = Reader(folder, manifest), torch.atleast_1d(values)
    assert torch.equal(reader.tensor("batch/x"), values)
    for held in torch.arange(len(rows)).chunk(ranks):
        windows = reader.windows("batch/x", [(int(held[0]), int(held[-1]) + 1)])
        read = torch.cat([part for _, part in reader.stream(windows, torch.device("cpu"))])
        assert torch.equal(read[held - windows[0].start], rows[held])


@pytest.mark.parametrize(
    ("key", "mebibytes", "chunks"),
    [("grad/w", 4, 4), ("grad/w", 16, 8), ("grad/w", 64, 16), ("weight/w", 64, 64)],
)
def test_only_results_get_larger_chunks_and_never_fewer_than_a_node_has_ranks(key, mebibytes, chunks):
    entry = entry_for(key, torch.empty(256 * mebibytes, 1024, device="meta"))
    assert entry.rows == chunks * entry.chunk_rows


@pytest.mark.parametrize("ahead", [2**10, 2**16, 2**18])
def test_reading_runs_ahead_but_no_further_than_its_limit(monkeypatch, ahead):
    monkeypatch.setattr("gradsnap.golden.reader.AHEAD_BYTES", ahead)
    reader, asked = Reader(*locate(str(LLAMA))), []
    entries = reader.manifest.tensors

    def windows():
        for key in reader.manifest.keys("weight", "grad"):
            asked.append(entries[key].rows * entries[key].row_bytes)
            yield from reader.windows(key, [(0, entries[key].rows)])

    # The last window asked for is not read until there is room for it.
    waiting = [asked[given:-1] for given, _ in enumerate(reader.stream(windows(), torch.device("cpu")))]
    assert len(waiting) == len(asked) == 76
    assert all(sum(sizes) <= ahead or len(sizes) == 1 for sizes in waiting)
    assert max(map(sum, waiting)) > ahead / 2


def test_a_forked_process_reads_with_threads_of_its_own(monkeypatch):
    monkeypatch.setattr("gradsnap.golden.reader._THREAD_THRESHOLD_BYTES", 0)

    def read():
        reader = Reader(*locate(str(LLAMA)))
        windows = [w for key in reader.manifest.keys("grad") for w in reader.windows(key, [(0, 1)])]
        assert [window for window, _ in reader.stream(windows, torch.device("cpu"))] == windows

    read()
    child = multiprocessing.get_context("fork").Process(target=read)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@seeded
@given(
    sizes=st.lists(small, min_size=1, max_size=3),
    other=small,
    groups=st.integers(1, 3),
    dim=st.integers(0, 1),
    padding=st.integers(0, 3),
    transpose=st.booleans(),
    shard_dim=st.integers(0, 1),
    ranks=st.integers(1, 4),
)
def test_a_mapping_undoes_fusing_padding_transposing_and_sharding(
    sizes, other, groups, dim, padding, transpose, shard_dim, ranks
):
    golden = {
        f"layer.7.part{index}": torch.arange(size * groups * other).view(-1, other).movedim(0, dim)
        + 1e3 * index
        for index, size in enumerate(sizes)
    }
    chunks = [values.chunk(groups, dim) for values in golden.values()]
    mine = torch.cat([parts[group] for group in range(groups) for parts in chunks], dim)
    if padding:  # to a length that the ranks divide, as Megatron pads a vocabulary
        extra = padding + -(mine.shape[dim] + padding) % ranks
        mine = torch.nn.functional.pad(mine, (0, extra) if dim else (0, 0, 0, extra), value=-1)
    mine = mine.T if transpose else mine
    shards = [*mine.chunk(ranks, shard_dim), *[mine.narrow(shard_dim, 0, 0)] * ranks][:ranks]

    pieces = {name: [] for name in golden}
    for rank, shard in enumerate(shards):
        sources = [name.replace("7", "*") for name in golden]
        mapping = Mapping().fuse("block.*.w", sources, dim=dim, groups=groups)
        mapping.shard("block.*.w", dim=shard_dim, rank=rank, size=ranks)
        if padding:
            mapping.pad("block.*.w", dim=dim)
        if transpose:
            mapping.transpose("block.*.w")
        local, shape = Piece(shard, (0, 0)), tuple(shard.shape)
        placed = place(mapping, ["block.7.w"], local, shape, lambda name: tuple(golden[name].shape))
        assert placed.padding is None or (placed.padding == -1).all()
        for name, piece in placed.pieces:
            pieces[name] += [piece] if piece.values.numel() else []
    for name, values in golden.items():
        assert sum(piece.values.numel() for piece in pieces[name]) == values.numel()
        assert torch.equal(assemble(pieces[name]), values)


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return shutil.copytree(LLAMA, tmp_path_factory.mktemp("parser") / "golden")


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=5,
)


def open_with(folder, content):
    """The manifest, or None if it is refused in the proper way."""
    (folder / MANIFEST_NAME).write_bytes(content)
    try:
        return locate(folder)[1]
    except InputError as error:
        assert str(folder) in str(error)
        return None


@settings(seeded, max_examples=30)
@given(notes=st.lists(st.text()), reference=st.dictionaries(st.text(), json_values, max_size=3))
def test_a_manifest_reads_back_as_it_was_written(golden, notes, reference):
    manifest = read_manifest(LLAMA)
    manifest.warnings, manifest.reference = notes, reference
    assert open_with(golden, dump_manifest(manifest).encode()) == manifest


@seeded
@given(where=st.floats(0, 1), removed=st.integers(0, 3), added=st.binary(max_size=3))
def test_changed_bytes_are_refused_or_change_nothing(golden, where, removed, added):
    content = (LLAMA / MANIFEST_NAME).read_bytes()
    at = int(where * len(content))
    assert open_with(golden, content[:at] + added + content[at + removed :]) in (None, read_manifest(LLAMA))


@settings(seeded, max_examples=200)
@given(path=st.lists(st.integers(0, 1000), min_size=1, max_size=4), value=json_values)
def test_any_value_in_any_field_is_refused_or_leaves_the_results_listed(golden, path, value):
    fields = node = json.loads((LLAMA / MANIFEST_NAME).read_text())
    for choice in path:
        if isinstance(node, dict | list) and node:
            parent, key = (
                node,
                list(node)[choice % len(node)] if isinstance(node, dict) else choice % len(node),
            )
            node = parent[key]
    parent[key] = value
    fields["digest"] = digest_of(fields)
    manifest = open_with(golden, json.dumps(fields).encode())
    assert manifest is None or manifest.tensors.keys() == read_manifest(LLAMA).tensors.keys()


@seeded
@given(
    names=st.tuples(
        *(st.sampled_from(group) for group in (["ddp", "fsdp2", "hsdp"], ["tp", "sp"], ["cp"], ["pp"]))
    ).flatmap(st.permutations),
    sizes=st.lists(small, min_size=1, max_size=4),
    first_is_free=st.booleans(),
)
def test_a_strategy_parses_back_to_its_sizes(names, sizes, first_is_free):
    axes = dict(zip(names, sizes, strict=False))
    parts = [f"{name}:{size}" for name, size in axes.items()]
    text = "+".join([names[0], *parts[1:]] if first_is_free else parts)
    assert strategy_sizes(text, math.prod(sizes)) == axes


@seeded
@given(
    words=st.lists(st.sampled_from([*STRATEGIES, "+", ":", ":2", ":0", "-", "a.py:f"]) | st.text(max_size=2)),
    nproc=st.integers(1, 16),
)
def test_any_text_is_refused_or_uses_every_rank(words, nproc):
    text = "".join(words)
    try:
        sizes = strategy_sizes(text, nproc)
    except InputError as error:
        assert "strategy" in str(error)
    except InvalidCombination:
        assert parse_strategy(text)
    else:
        assert math.prod(sizes.values()) == nproc and min(sizes.values()) >= 1
