"""Predict each token from those before it."""

from typing import Any

from gradsnap.observe.calls import IGNORE
from gradsnap.sources.builtin.data.examples import Row
from gradsnap.sources.builtin.tasks.language_model import LanguageModel
from gradsnap.sources.builtin.tasks.token_batches import BatchMaker


class CausalLM(LanguageModel):
    head, model_types = "ForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"
    shift = 1

    @classmethod
    def preference(cls, config: dict[str, Any], named: bool) -> int | None:
        if config.get("is_encoder_decoder"):
            return None
        return 2 if named or config.get("is_decoder") else 0

    def label(self, rows: list[Row], maker: BatchMaker) -> list[tuple[list[int], list[int]]]:
        return [
            (ids, [t if keep else IGNORE for t, keep in zip(ids, scored, strict=True)])
            for ids, scored in rows
        ]
