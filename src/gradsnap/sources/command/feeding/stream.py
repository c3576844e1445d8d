"""A golden's batches from one source, as a stream of samples that can be dealt in batches of any size."""

import bisect
import functools
import itertools

from gradsnap.golden.keys import parse_key
from gradsnap.golden.reader import Reader
from gradsnap.sources.command.feeding.batches import (
    Form,
    Leaves,
    digests_of,
    form_of,
    join_packed,
    join_rows,
    packed_lengths,
)


class Stream:
    def __init__(self, reader: Reader, at: str, source: int) -> None:
        """`at` the loader, `source` is that loader's number. At the model, it is a step."""
        self._reader, found = reader, dict[int, dict[int, tuple[str, str]]]()
        prefix = f"{source}/" if at == "loader" else ""
        for key in (
            reader.manifest.keys("loaded") if at == "loader" else reader.manifest.keys("batch", step=source)
        ):
            if (name := parse_key(key).name).startswith(prefix):
                number, order, path = name.removeprefix(prefix).split("/", 2)
                found.setdefault(int(number), {})[int(order)] = (path, key)
        self._keys = [dict(keys[order] for order in sorted(keys)) for _, keys in sorted(found.items())]
        self.batch = functools.lru_cache(4)(self._read)
        self.forms = [{path: self._form(key) for path, key in keys.items()} for keys in self._keys]
        sizes = [next(iter(forms.values())).shape[0] for forms in self.forms]
        packs = self._packs() if at == "loader" else None
        self.is_packed = packs is not None
        self.starts = list(itertools.accumulate(packs or sizes, initial=0))  # of each batch, and then the end

    @functools.cached_property
    def digests(self) -> list[int]:
        """Of each row of each batch."""
        return [digest for number in range(len(self.forms)) for digest in digests_of(self.batch(number))]

    def _form(self, key: str) -> Form:
        entry = self._reader.manifest.tensors[key]
        return form_of(entry.given_as or entry.dtype, entry.shape)

    def _read(self, number: int) -> Leaves:
        return {path: self._reader.tensor(key) for path, key in self._keys[number].items()}

    def _packs(self) -> list[int] | None:
        """How many samples each batch has, if they are packed. Rows of one width are samples, whatever they hold."""
        firsts = {next(iter(forms.values())) for forms in self.forms}
        if not firsts or any(form.kind == "float" or form.shape[:-1] not in ((), (1,)) for form in firsts):
            return None
        packs = [packed_lengths(self.batch(number)) for number in range(len(self._keys))]
        has_boundaries = len({len(form.shape) for form in self.forms[0].values()}) > 1
        if not all(packs) or not (len(firsts) > 1 or has_boundaries):
            return None
        return [len(lengths or ()) for lengths in packs]

    def batch_of(self, samples: list[int]) -> Leaves:
        parts = []
        for number, held in itertools.groupby(samples, lambda sample: bisect.bisect(self.starts, sample) - 1):
            own = [sample - self.starts[number] for sample in held]
            if own == list(range(self.starts[number + 1] - self.starts[number])) and len(own) == len(samples):
                return self.batch(number)
            parts.append((self.batch(number), own))
        return join_packed(parts) if self.is_packed else join_rows(parts)
