"""Regular expressions, rewritten so that llguidance can follow them cheaply."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace

from llguidance import regex_to_lark

from inkstream.errors import RequestError

DEEPEST_NESTING = 50
LARGEST_UNTANGLED = 32  # terms in a group. Rewriting repeats them, so it has to stop somewhere.

_PIECE = re.compile(
    r"""(?P<open> \( (?: \?<?[=!] | \?P?<\w+> | \?[a-zA-Z-]*: | (?!\?) ) )
    | (?P<count> (?: [*+?] | \{(?P<least>\d{1,9}) (?P<comma>,)? (?P<most>\d{1,9})? \} ) \?? )
    | \(\?[a-zA-Z-]+\) | \\[pPxuU]\{[^{}]*\} | \\[pP]. | \\x.. | \\u.{4} | \\U.{8} | \\.
    | \[ \^? \]? (?: \\. | \[ (?: \\. | [^][\\] )*+ \] | [^][\\] )*+ \]
    | .""",
    re.VERBOSE | re.DOTALL,
)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class Term:
    """An atom, or a group that opens with `text`, and how often it is repeated."""

    text: str
    branches: list[list["Term"]] = field(default_factory=list)
    least: int = 1
    most: int | None = 1

    @property
    def repeated(self) -> bool:
        return (self.least, self.most) != (1, 1)


def parse(regex: str) -> list[list[Term]]:
    """The branches of a regex in Rust's syntax. ValueError if its structure is unclear."""
    groups = [Term("", [[]])]
    for piece in _PIECE.finditer(regex):
        text, branch = piece[0], groups[-1].branches[-1]
        if piece["open"] and len(groups) <= DEEPEST_NESTING:
            groups.append(Term(text, [[]]))
        elif text == ")" and len(groups) > 1:
            groups[-2].branches[-1].append(groups.pop())
        elif text == "|":
            groups[-1].branches.append([])
        elif piece["count"] and branch and not branch[-1].repeated:
            least, most = _counts(piece)
            branch[-1] = replace(branch[-1], least=least, most=most)
        elif piece["open"] or piece["count"] or text in "()[{":
            raise ValueError(f"{text!r} is out of place at character {piece.start()}")
        else:
            branch.append(Term(text))
    if len(groups) > 1:
        raise ValueError("a group is not closed")
    return groups[0].branches


def written(*branches: list[Term]) -> str:
    """A regex for the same texts as `branches`, with its repetitions untangled."""
    return "|".join("".join(map(_written_term, branch)) for branch in branches)


def regex_rule(regex: str) -> str:
    """The right side of a Lark rule for a request's `regex`."""
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it unremarked
        raise RequestError("regex cannot be used: it ends in a lone backslash", "regex")
    if not re.search(r"\(\?[a-zA-Z]*x", regex):  # under this flag, spaces and comments are no atoms
        with suppress(ValueError):  # llguidance knows more syntax, and explains what is wrong
            regex = written(*parse(regex))
    return f"/{regex_to_lark(regex, use_ascii='d')}/"  # \d is 0-9, not every script's digits


def may_tangle(regex: str) -> bool:
    """Whether a group is counted, so that the lexer may have many counts to follow at once."""
    return bool(re.search(r"\)\s*\{\s*(\d*\s*,\s*)?\d\d", regex))


def _counts(piece: re.Match[str]) -> tuple[int, int | None]:
    if not piece["least"]:
        return _COUNTS[piece[0][0]]
    least = int(piece["least"])
    return least, int(piece["most"]) if piece["most"] else None if piece["comma"] else least


def _written_term(term: Term) -> str:
    if not term.branches:
        return term.text + _written_count(term)
    if untangled := _untangled(term):
        return untangled
    opening = "(" if term.text.endswith(">") else term.text  # a name may not appear twice
    return f"{opening}{written(*term.branches)}){_written_count(term)}"


def _size(terms: list[Term]) -> int:
    """How many terms there are, with a counted group weighing as much as it may grow."""
    return sum(
        1 + sum(map(_size, term.branches)) * (8 if (term.most or 0) > 2 else 1) for term in terms
    )


def _written_count(term: Term) -> str:
    return f"{{{term.least},{'' if term.most is None else term.most}}}" if term.repeated else ""


def _untangled(group: Term) -> str | None:
    r"""Write `(\w+\s?){1,100}` as `(\w+\s){0,99}\w+\s?`, and leave other shapes alone.

    The first can split a word anywhere, so the lexer must follow every count that is possible.
    In the second, a round ends only where something stands between two runs.
    """
    if group.text not in ("(", "(?:") or len(group.branches) > 1:
        return None
    if group.most is None or group.most <= max(group.least, 2):
        return None
    terms = [_bare(term) for term in group.branches[0]]
    if _size(terms) > LARGEST_UNTANGLED:
        return None
    needed = [term for term in terms if term.least] or [t for t in terms if t.most is None][:1]
    if len(needed) != 1 or needed[0].least > 1 or needed[0].most in (0, 1):
        return None
    place = terms.index(needed[0])
    before, run, after = terms[:place], needed[0], terms[place + 1 :]
    gap = [term for term in after + before if term.most != 0]
    gaps = [[replace(term, least=1), *gap[index + 1 :]] for index, term in enumerate(gap)]
    fixed = max(group.least - 1, 0)
    head = [replace(group, least=fixed, most=fixed)] if fixed else []
    # A round is a run and a gap, or a run that is as long as it may be.
    options = [[run, Term("(?:", gaps)]] if gap else []
    options += [[replace(run, least=run.most)]] if run.most else []
    rounds = [Term("(?:", options, 0, group.most - fixed - 1)] if options else []
    whole = written([*head, *before, *rounds, run, *after])
    return f"(?:{whole}){'' if group.least else '?'}"


def _bare(term: Term) -> Term:
    """`term` without brackets that hold nothing else."""
    plain = term.text in ("(", "(?:") and not term.repeated
    if plain and len(term.branches) == 1 and len(term.branches[0]) == 1:
        (inner,) = term.branches[0]
        return _bare(inner) if inner.repeated else term
    return term
