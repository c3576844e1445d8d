#!/bin/sh
# Install gradsnap and Megatron-FSDP, leaving this environment's own torch and Transformer Engine in place.
set -eu
pins=$(mktemp)
trap 'rm -f "$pins"' EXIT
installed=$(python3 -m pip list --format=freeze)
# Pinned, so that pip fails rather than replaces them.
echo "$installed" | grep -iE '^(torch|triton|flash[-_]attn|transformer[-_]engine[-_a-z0-9]*)==' >"$pins" ||
  { echo "This Python has no torch. Use an image that has, or install it first." >&2; exit 1; }
# megatron-core has its own copy, which the package would hide.
if echo "$installed" | grep -qiE '^megatron[-_]core=='; then project=.; else project='.[megatron-fsdp]'; fi
python3 -m pip install --constraint "$pins" "$project"
