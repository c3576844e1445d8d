"""Keep a command line's secrets out of goldens, reports and logs. Imports no torch.

`redact` is for files, which people publish: it keeps what is plainly harmless, and hides the rest.
`mask` is for the terminal, where a command should stay usable: it hides only what looks like a secret.
"""

import contextlib
import enum
import itertools
import os
import re
import shlex
import shutil
from collections.abc import Iterable

HIDDEN = "***"

# What a file may hold.
_PROGRAM = (
    r"python[\d.]*|torchrun|accelerate|launch|deepspeed|srun|mpirun|uv|poetry|run|(?:ba|z)?sh|env|export|cd"
)
_FOLDER = r"(?:/?[\w.-]+/)*"
_LAUNCHER = rf"{_FOLDER}(?:python[\d.]*|torchrun|launch|run|deepspeed)|torch\.distributed\.run"
_NAME = r"[A-Za-z_][\w.-]{0,63}"
_FLAG = rf"--{_NAME}|-[A-Za-z]"
_OPERATOR = r"[;&|()<>]{1,2}"
_NUMBER = r"-?(?:\d{1,4}(?:\.\d{0,6})?|\.\d{1,6})(?:e[-+]?\d\d?)?|\d\d?(?:,\d\d?){1,15}"
_KEYWORD = (
    r"(?i:true|false|yes|no|on|off|none|auto|cpu|cuda|localhost|127\.0\.0\.1"
    r"|(?:fp|bf|tf|b?float)?(?:8|16|32|64)(?:-mixed|-true)?)"
)
# After such a name even a number is hidden.
_SENSITIVE = r"(?i)token(?!s|iz)|key|secret|pass|pw|auth|cred|cookie|code|pin(?![a-z]|.mem)|otp|^-p$"
# Of a model's settings and of the strings in its code, these are kept.
_CHOICE = (
    rf"{_KEYWORD}|(?:quick_?)?(?:[egr]|ge|re|se|si|swig|geg|leaky_re)?lu[26]?(?:_new|_fast|_pytorch_tanh)?|swish|tanh"
    r"|sigmoid|softmax|mean|sum|-?inf|default|linear|dynamic|yarn|llama3|rope|rotary|absolute|causal|left|right"
    r"|zeros|reflect|same|valid|(?i:layer_?norm|rms_?norm)"
)
_SOURCE_TEXT = (
    r"""(?P<quote>\"{3}|'{3}|["'])(?P<text>(?:\\.|.)*?)(?:(?P=quote)|$)|(?P<comment>#.*)"""
    r"|(?<![\w.])(?:0[xX]\w{5,}|\d[\d_]{7,})"
)
_MOST_SOURCE = 200  # characters

# What the terminal does not show.
_SECRET = (
    r"(?:[\w.-]*(?:token|(?:api|access|secret|private)key|secret|passw(?:or)?d|passphrase|pwd|webhook(?:.?url)?)"
    r"|(?:[\w.]+[-_.])*(?:key|pass|pw|auth|credentials?|cookie|headers?|dsn))"
)
_VALUE = r"""(?:'[^']*'|"[^"]*"|[^\s'"]+)"""
_SECRETS = (
    rf"(?i)((?<![\w-])--?{_SECRET}(?:=|\s+(?!-))){_VALUE}",
    rf"(?i)((?<![\w.-]){_SECRET}(?:_ID)?=){_VALUE}",
    rf"""(?i)("{_SECRET}"\s*:\s*){_VALUE}""",
    rf"""(?i)((?<![\w.-])(?:{_SECRET}|authorization): +)[^'"\n]+""",
    r"(://)[^/\s]+(?=@)",
    r"""(://[^/\s]*hook[^/\s]*/|://\S*?hooks?/)[^\s'"]+""",
    r"""(?i)(\bBearer\s+|[?&](?:sig|signature|X-Amz-\w+)=)[^\s'"&]+""",
    r"()\b(?:hf_|ghp_|github_pat_|sk-|AKIA)[A-Za-z0-9_-]{16,}",
)


def redact(text: str, folder: str | None = ".") -> str:
    """A command's programs, scripts, names of flags and variables, short numbers and switches.

    Config files are kept too, if they are in `folder`. With None, the result depends on `text` alone.
    """
    kept: list[str] = []
    before, has_program, has_script = "", False, False
    in_launcher = False  # among a launcher's own flags
    for word in _split(text):
        after_flag = _is(_FLAG, before)
        assignment = re.fullmatch(rf"((?:--|\+{{0,2}}){_NAME})=([^=].*)", word, re.DOTALL | re.ASCII)
        if after_flag and re.search(_SENSITIVE, before):
            shown = HIDDEN
        elif _is(f"{_FLAG}|--|{_OPERATOR}", word):
            shown = word
        elif assignment:
            name, value = assignment.groups()
            value = HIDDEN if re.search(_SENSITIVE, name) else _value(value, folder)
            # A flag's value may be a password with a = in it.
            is_value = after_flag and not name.startswith("--")
            shown = HIDDEN if is_value and value == HIDDEN else f"{name}={value}"
        elif not has_program and _is_program(word, folder):
            shown = word
        elif not has_script and _is(rf"{_FOLDER}[\w.-]+\.(?:py|sh)", word):
            shown, has_script = word, True
        elif not has_script and before == "-m" and _is(_NAME, word) and in_launcher:
            shown, has_script = word, word != "torch.distributed.run"
        elif before == "-c" and _is(rf"{_FOLDER}(?:ba|z)?sh", kept[-2:][0]):
            shown = _quote(redact(word, folder))
        elif (
            before == "cd"
            and folder
            and _is(rf"{_FOLDER}[\w.-]*", word)
            and os.path.isdir(inner := os.path.join(folder, word))
        ):
            shown, folder = word, inner
        elif not has_script and _is(_PROGRAM, word):
            shown = word
        elif _is(r"-[A-Za-z].+", word) and not after_flag:  # as in -pPASSWORD
            shown = word[:2] + HIDDEN
        else:
            shown = _value(word, folder)
        kept.append(shown)
        if _is(_LAUNCHER, shown):
            in_launcher = True
        elif shown == HIDDEN or _is(_OPERATOR, word) or not (after_flag or word.startswith("-")):
            in_launcher = False
        if _is(_OPERATOR, word):
            has_program = has_script = False
        elif not assignment and word != "env":
            has_program = True
        before = word
    return " ".join(kept)


def redact_rerun(text: str) -> str:
    """A `snap` command line, with the user's commands in it redacted."""
    words = shlex.split(text)
    end = words.index("--") if "--" in words else len(words)
    ours = [part for word in words[:end] for part in re.split(r"(?:(?<=^--resume)|(?<=^--reference))=", word)]
    kept = [
        _quote(redact(word) if before in ("--resume", "--reference") else word)
        for before, word in itertools.pairwise(["", *ours])
    ]
    if command := words[end + 1 :]:
        kept += ["--", _quote(redact(command[0])) if len(command) == 1 else redact(shlex.join(command))]
    return " ".join(kept)


def redact_source(line: str) -> str:
    """A line of Python without its comment, its long numbers and what its strings hold, unless that is a switch."""

    def hidden(found: re.Match[str]) -> str:
        if found["comment"]:
            return ""
        if found["quote"]:
            return found[0] if _is(_CHOICE, found["text"]) else f"{found['quote']}{HIDDEN}{found['quote']}"
        return HIDDEN

    return mask(re.sub(_SOURCE_TEXT, hidden, line)).strip()[:_MOST_SOURCE]


def harmless_setting(name: str, value: object) -> str | None:
    """A setting's value as text, if it is a plain one that cannot be a secret."""
    if value is None or type(value) is bool:
        return str(value)
    if re.search(_SENSITIVE, name):
        return None
    if isinstance(value, int | float) and not isinstance(value, enum.Enum):
        return f"{value:.9g}" if abs(value) <= 10**7 else None
    return value if type(value) is str and _is(_CHOICE, value) else None


def mask(text: str) -> str:
    for secret in _SECRETS:
        text = re.sub(secret, rf"\1{HIDDEN}", text)
    return text


def mask_words(words: Iterable[str]) -> str:
    """Word by word, so that the quoting stays whole."""
    masked = (
        HIDDEN if _is(rf"(?i)--?{_SECRET}", before) and not word.startswith("--") else mask(word)
        for before, word in itertools.pairwise(["", *words])
    )
    return " ".join(map(_quote, masked))


def _split(text: str) -> list[str]:
    lexer = shlex.shlex(text.replace("\\\n", ""), posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words: list[str] = []
    with contextlib.suppress(ValueError):  # a quote that is never closed
        words.extend(lexer)
        return words
    return [*words, HIDDEN]


def _is(pattern: str, word: str) -> bool:
    return re.fullmatch(pattern, word, re.ASCII) is not None


def _is_program(word: str, folder: str | None) -> bool:
    if _is(rf"{_FOLDER}(?:{_PROGRAM})", word):
        return True
    if folder is None or not _is(rf"{_FOLDER}[\w.-]+", word) or word.endswith((".py", ".sh")):
        return False
    return shutil.which(os.path.join(folder, word) if "/" in word else word) is not None


def _value(word: str, folder: str | None) -> str:
    is_file = folder is not None and os.path.isfile(os.path.join(folder, word))
    if _is(f"{_NUMBER}|{_KEYWORD}", word) or (is_file and _is(r".+\.(?:py|sh|ya?ml|toml|json)", word)):
        return shlex.quote(word)
    return HIDDEN


def _quote(word: str) -> str:
    return word if _is(r"(?:[\w@%+=:,./-]|\*\*\*)+", word) else shlex.quote(word)
