"""Predict hidden tokens from the rest of their row."""

from gradsnap.observe.calls import IGNORE
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.tasks.language_model import LanguageModel
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker


class MaskedLM(LanguageModel):
    head, model_types = "ForMaskedLM", "MODEL_FOR_MASKED_LM_MAPPING_NAMES"

    def label(self, rows: list[Row], maker: BatchMaker) -> list[tuple[list[int], list[int]]]:
        labelled, random = [], maker.random
        seen = sorted({token for row in rows for token in row.ids} - maker.special)
        for row, scored in rows:
            ids, labels = list(row), [IGNORE] * len(row)
            places = [
                place for place, token in enumerate(row) if token not in maker.special and scored[place]
            ]
            count = min(len(places), max(1, round(len(places) * random.uniform(0.1, 0.3))))
            for place in random.sample(places, count):
                labels[place], draw = row[place], random.random()
                ids[place] = maker.mask if draw < 0.8 else random.choice(seen) if draw < 0.9 else row[place]
            labelled.append((ids, labels))
        return labelled
