"""Imported by the process that ranks fork from, to set DeepSpeed up for a machine with no GPU."""

from gradsnap.sources.builtin.strategies.zero import import_deepspeed

import_deepspeed("cpu")
