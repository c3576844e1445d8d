"""The `snap` command: parse, call, render."""
