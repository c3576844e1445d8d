"""The values that each {NAME} in a command takes, the commands that they make, and how they are shown."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gradsnap.errors import InputError, suggest
from gradsnap.golden.redaction import HIDDEN
from gradsnap.hunt.pairs import Combination, with_values
from gradsnap.sources.command.command import Command

_NAME = r"[A-Za-z_][\w-]*"
_PLACEHOLDER = rf"(?<!\$)\{{({_NAME})\}}"  # ${NAME} is the shell's
_EXAMPLE = "--vary memory= --vary memory=--recompute"

# No error here quotes a value, which may be a secret.


def parse_vary(arguments: Iterable[str]) -> dict[str, list[str]]:
    """From each NAME=VALUE of the command line."""
    vary: dict[str, list[str]] = {}
    for number, argument in enumerate(arguments, 1):
        name, equals, value = argument.partition("=")
        if not equals or not re.fullmatch(_NAME, name):
            raise InputError(f"--vary number {number} is not NAME=VALUE. Write it as in {_EXAMPLE}.")
        vary.setdefault(name, []).append(value)
    return vary


def read_values(vary: Any) -> dict[str, list[str]]:
    """Each name's values as text, without repeats."""
    if not isinstance(vary, Mapping) or not vary:
        raise InputError("'vary' must map each name to its values, as in memory: ['', '--recompute'].")
    found = {}
    for name, given in vary.items():
        if not isinstance(name, str) or not re.fullmatch(_NAME, name):
            raise InputError("A name to vary has letters, digits, - and _, and no braces. Rename it.")
        values = given if isinstance(given, list | tuple | range) else [given]
        if not values or not all(type(value) in (str, int, float) for value in values):
            raise InputError(f"The values of '{name}' must be text or numbers. Give one or more, in quotes.")
        by_words: dict[tuple[str, ...], str] = {}
        for number, value in enumerate(map(str, values), 1):
            try:
                by_words.setdefault(tuple(shlex.split(value)), value)
            except ValueError as error:
                raise InputError(
                    f"Value {number} of '{name}' cannot be split into words: {error}. Correct its quotes."
                ) from None
        found[name] = list(by_words.values())
    return found


def names_in(command: Command) -> list[str]:
    return re.findall(_PLACEHOLDER, command.typed)


class Variations:
    def __init__(self, vary: Any, commands: Sequence[Command]) -> None:
        """`commands` are all those in which the names may stand."""
        self.values, self._commands = read_values(vary), commands
        self.sizes = [len(values) for values in self.values.values()]
        present = [name for command in commands for name in names_in(command)]
        for name in self.values:
            if name not in present:
                hint = suggest(name, [other for other in present if other not in self.values])
                raise InputError(
                    f"'{name}' is varied, and the command has no {{{name}}}.{hint} Write {{{name}}} where its "
                    "values go."
                )
        self.public = self._labels(lambda command: command.text)  # for files
        self.shown = self._labels(lambda command: command.shown)  # for the terminal

    def chosen(self, combination: Combination) -> dict[str, list[str]]:
        """Each name's words."""
        named = zip(self.values.items(), combination, strict=True)
        return {name: shlex.split(values[number]) for (name, values), number in named}

    def fill(self, command: Command, combination: Combination) -> Command:
        chosen = self.chosen(combination)
        if command.is_shell:
            return Command(_fill_text(command.typed, chosen), command.folder)
        words = [filled for word in command.given for filled in _fill_word(str(word), chosen)]
        # A lone word with spaces in it would be taken for a shell's text.
        return Command(shlex.join(words) if len(words) == 1 and " " in words[0] else words, command.folder)

    def _labels(self, render: Callable[[Command], str]) -> dict[str, list[str]]:
        """A value shows only what `render` shows of it in the command, whichever value stands before it."""
        baseline = (0,) * len(self.sizes)
        neighbours = [(name, number) for name, size in enumerate(self.sizes) for number in range(size)]
        labels: dict[str, list[str]] = {}
        for place, (name, values) in enumerate(self.values.items()):
            commands = [command for command in self._commands if name in names_in(command)]
            labels[name] = []
            for number, value in enumerate(values):
                around = {with_values(baseline, other, (place, number)) for other in neighbours}
                texts = [render(self.fill(command, each)) for command in commands for each in around]
                words = shlex.split(value)
                kept = [_visible_part(word, texts) for word in words]
                # Its number tells it from other values that look the same.
                labels[name].append(value if kept == words else f"{' '.join(kept)} #{number + 1}")
        return labels


def _visible_part(word: str, texts: list[str]) -> str:
    for part in (word, f"{word.partition('=')[0]}={HIDDEN}"):
        if all(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", text) for text in texts):
            return part
    return HIDDEN


def _fill_word(word: str, chosen: dict[str, list[str]]) -> list[str]:
    """As a shell expands a variable: text around it joins its first and last words, and an empty one vanishes."""
    if re.search(r"\s", word):  # one quoted argument, such as the text of `bash -c`
        return [re.sub(_PLACEHOLDER, lambda m: shlex.join(chosen[m[1]]) if m[1] in chosen else m[0], word)]
    words, end = [""], 0
    for match in re.finditer(_PLACEHOLDER, word):
        if match[1] in chosen:
            first, *rest = chosen[match[1]] or [""]
            words[-1] += word[end : match.start()] + first
            words += rest
            end = match.end()
    words[-1] += word[end:]
    return [] if end and words == [""] and not chosen.get(word[1:-1]) else words


def _fill_text(text: str, chosen: dict[str, list[str]]) -> str:
    """Quote each value, so that the shell that runs `text` takes it for plain words."""
    open_quote = ""

    def replace(match: re.Match[str]) -> str:
        nonlocal open_quote
        if match[0][-1] == "'" == open_quote or match[0] == open_quote:  # a backslash cannot escape that '
            open_quote = ""
        elif match[0] in ("'", '"') and not open_quote:
            open_quote = match[0]
        if match[1] not in chosen:
            return match[0]
        words = shlex.join(chosen[match[1]])
        if open_quote and not re.fullmatch(r"[\w@%+=:,./ -]*", words, re.ASCII):
            return open_quote + shlex.quote(words) + open_quote
        return words

    return re.sub(rf"""{_PLACEHOLDER}|\\[\\'"]|['"]""", replace, text)
