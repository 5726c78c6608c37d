"""A request's regex as a rule of a grammar."""

from llguidance import regex_to_lark

from inkstream.errors import RequestError


def regex_rule(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it unremarked
        raise RequestError("regex cannot be used: it ends in a lone backslash", "regex")
    return f"/{regex_to_lark(regex, use_ascii='d')}/"  # \d is 0-9, not every script's digits
