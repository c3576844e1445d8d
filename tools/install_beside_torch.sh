#!/bin/sh
# Install gradsnap and megatron-fsdp, leaving this environment's own torch and Transformer Engine in place.
set -eu
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
# Pinned, so that pip fails rather than replaces them.
python -m pip list --format=freeze | grep -iE '^(torch|triton|flash[-_]attn|transformer[-_]engine[-_a-z0-9]*)==' >"$pins"
python -m pip install --constraint "$pins" '.[megatron-fsdp]'
