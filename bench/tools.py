"""How well, and how quickly, a running server calls tools through the openai SDK.

python bench/tools.py choice URL [--temperature 0]    any OpenAI-style server
python bench/tools.py speed URL                       Inkstream
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

import typer
from openai import OpenAI, omit

from tool_questions import NEED_A_TOOL, NEED_NONE, TOOLS

CLIENTS = 4
ANSWER_TOKENS = 64
TIMED_TOKENS = 96

app = typer.Typer(add_completion=False)


def connect(url: str) -> Any:
    return OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions


def asking(question: str) -> list[Any]:
    return [{"role": "user", "content": question}]


def is_right(question: str, calls: list[Any]) -> bool:
    if question not in NEED_A_TOOL:
        return not calls
    name, expected = NEED_A_TOOL[question]
    if [call.function.name for call in calls] != [name]:
        return False
    try:
        given = json.loads(calls[0].function.arguments)
    except ValueError:
        return False
    return all(str(given.get(key)).lower() == str(expected[key]).lower() for key in expected)


@app.command()
def choice(url: str, temperature: float | None = None) -> None:
    """Count the questions that get the right call, or rightly none."""
    chat = connect(url)

    def judge(question: str) -> bool:
        answer = chat.create(
            model="any",
            messages=asking(question),
            tools=TOOLS,
            max_tokens=ANSWER_TOKENS,
            temperature=omit if temperature is None else temperature,
        )
        return is_right(question, answer.choices[0].message.tool_calls or [])

    with ThreadPoolExecutor(CLIENTS) as clients:
        for label, questions in [("need a tool", list(NEED_A_TOOL)), ("need none", NEED_NONE)]:
            print(f"{sum(clients.map(judge, questions))} of {len(questions)} that {label}")


@app.command()
def speed(url: str, rounds: int = 7) -> None:
    """Time decoding with ten tools against plain decoding, and count a second turn's cache hit."""
    chat = connect(url)

    def decoding_rate(seed: int, **fields: Any) -> float:
        """After the first round, the prompt comes from the prefix cache."""
        began = time.perf_counter()
        answer = chat.create(
            model="any",
            messages=asking("Write a long email to desk@example.com about the history of tea."),
            max_tokens=TIMED_TOKENS,
            seed=seed,
            extra_body={"min_tokens": TIMED_TOKENS},
            **fields,
        )
        return float(answer.usage.completion_tokens / (time.perf_counter() - began))

    cases: dict[str, dict[str, Any]] = {
        "plain": {},
        "ten tools, auto": {"tools": TOOLS},
        "ten tools, required": {"tools": TOOLS, "tool_choice": "required"},
    }
    rates = [[decoding_rate(seed, **fields) for fields in cases.values()] for seed in range(rounds)]
    for name, own in zip(cases, zip(*rates, strict=True), strict=True):
        print(f"{name}: {median(own):.0f} tokens/s")

    messages = asking("Is it raining in Lisbon right now?")
    fields = {"model": "any", "tools": TOOLS, "temperature": 0, "max_tokens": ANSWER_TOKENS}
    first = chat.create(messages=messages, tool_choice="required", **fields)
    messages.append(said := first.choices[0].message)
    messages += [{"role": "tool", "tool_call_id": c.id, "content": "dry"} for c in said.tool_calls]
    cached = chat.create(messages=messages, **fields).usage.prompt_tokens_details.cached_tokens
    print(f"second turn: {cached} of the first turn's {first.usage.total_tokens} tokens are cached")


if __name__ == "__main__":
    app()
