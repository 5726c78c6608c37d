"""Speculation beside none, through the library, in paired rounds on the same seeds.

    python bench/speculation.py [MODEL] [--precision 16] [--rounds 3] [--case German]...

Each case changes one thing from one client who chats in English with top-k 40. The two sides must
give the same tokens. A long context is read once beforehand, so its rounds time only the answer.
"""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import typer

from features import OPTIONS
from inkstream import GenerateOptions, LanguageModel, load
from inkstream.settings import DEFAULT_CHAT_MODEL
from inkstream_cli.benchmarking.prompter import Prompter
from inkstream_cli.benchmarking.questions import QUESTIONS
from inkstream_cli.benchmarking.workloads import SAMPLING, read_corpus

GERMAN = (
    "Erkläre mir bitte auf Deutsch, warum es Jahreszeiten gibt.",
    "Was kann man an einem Wochenende in Hamburg unternehmen?",
    "Schreibe einen kurzen Brief an meine Nachbarin, die Geburtstag hat.",
)
CHINESE = (
    "请用中文介绍一下长城的历史。",
    "怎样才能养成早睡早起的习惯。请给我一些建议。",
    "写一段关于春天的短文。",
)
CODE = (
    "Write a Python function that merges two sorted lists.",
    "Write a JavaScript class for a queue with a size limit.",
    "Write a C function that counts the words in a string.",
)
LISTS = ("List some painters as JSON.", "Invent a football team as JSON.", "List guests as JSON.")


class Case(NamedTuple):
    questions: Sequence[str] = QUESTIONS
    clients: int = 1
    context: int = 0
    """If not 0, this many tokens of the text take the place of a question."""
    options: Mapping[str, Any] = {}


CASES = {
    "English": Case(),
    **{f"{clients} clients": Case(clients=clients) for clients in (2, 4, 8)},
    "German": Case(GERMAN),
    "Chinese": Case(CHINESE),
    "code": Case(CODE),
    "greedy": Case(options={"temperature": 0}),
    "no filter": Case(options=OPTIONS["no filter"]),
    "penalties": Case(options=OPTIONS["all penalties"]),
    "schema": Case(LISTS, options=OPTIONS["json_schema"]),
    **{f"context {tokens}": Case(context=tokens) for tokens in (2000, 8000)},
}


class Run(NamedTuple):
    answers: list[list[int]]
    tokens_per_second: float


def prompts_for(case: Case, prompter: Prompter, number: int) -> list[list[int]]:
    if case.context:
        return [prompter.text[: case.context]]
    places = range(number * case.clients, (number + 1) * case.clients)
    return [prompter.ask(case.questions[place % len(case.questions)]) for place in places]


def run(model: LanguageModel, prompts: list[list[int]], seed: int, **fields: Any) -> Run:
    options = GenerateOptions.model_validate({**SAMPLING, **fields, "seed": seed})
    began = time.perf_counter()
    futures = [model.engine.submit(prompt, options, cache_scope="") for prompt in prompts]
    answers = [[token.id for token in future.result().tokens] for future in futures]
    return Run(answers, sum(map(len, answers)) / (time.perf_counter() - began))


def compare(
    sides: list[LanguageModel], name: str, prompter: Prompter, rounds: int, tokens: int
) -> str:
    """A row of the table."""
    case, pairs = CASES[name], []
    for side in sides:  # reads the context, and compiles the schema
        prompts = prompts_for(case, prompter, 0) if case.context else [prompter.ask("Hi")]
        run(side, prompts, 0, **case.options, max_new_tokens=1)
    for number in range(rounds):
        prompts = prompts_for(case, prompter, number)
        runs = {
            side: run(side, prompts, number, **case.options, max_new_tokens=tokens)
            for side in (sides[::-1] if number % 2 else sides)
        }
        off, auto = (runs[side] for side in sides)
        assert auto.answers == off.answers, f"speculation changed an answer: {name}, seed {number}"
        pairs.append((off.tokens_per_second, auto.tokens_per_second))
    rates = " | ".join(f"{median(side):,.0f}" for side in zip(*pairs, strict=True))
    gains = [auto / off for off, auto in pairs]
    return f"| {name} | {rates} | {median(gains):.2f}x | {min(gains):.2f} to {max(gains):.2f} |"


def main(
    model: Annotated[str, typer.Argument()] = DEFAULT_CHAT_MODEL,
    precision: int = 16,
    rounds: int = 3,
    tokens: Annotated[int, typer.Option(help="The length of an answer.")] = 40,
    case: Annotated[
        list[str] | None, typer.Option(help=f"The cases that contain this: {', '.join(CASES)}.")
    ] = None,
    text: Annotated[Path | None, typer.Option(help="The file to take contexts from.")] = None,
) -> None:
    names = [name for name in CASES if any(part in name for part in case or [""])]
    if not names:
        raise typer.BadParameter(f"no case is called that. Use: {', '.join(CASES)}")
    with (
        load(model, device="cpu", precision=precision, speculation="off") as off,
        load(model, device="cpu", precision=precision, speculation="auto") as auto,
    ):
        prompter = Prompter(off.tokenizer, read_corpus(text))
        print("| Tokens/s | Off | Auto | Median gain | Range |\n| --- |" + " ---: |" * 4)
        for name in names:
            if CASES[name].context + tokens <= off.context:
                print(compare([off, auto], name, prompter, rounds, tokens), flush=True)


if __name__ == "__main__":
    typer.run(main)
