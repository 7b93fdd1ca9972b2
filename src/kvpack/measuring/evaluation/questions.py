"""The user's own questions and answers, from a JSON Lines or a CSV file."""

from __future__ import annotations

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvpack.measuring.tasks import Answer, Tail, Trial
from kvpack.measuring.tokens import Encode
from kvpack.methods.pages import EXACT_ROWS
from kvpack.plumbing.files import MAX_TEXT_BYTES, read_text
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

TASK = "questions"
#: What each field may be called.
_FIELDS = {
    "question": ("question", "prompt", "query", "input"),
    "answer": ("answer", "answers", "target", "completion", "output"),
    "context": ("context", "document", "passage"),
}
_EXAMPLE = '{"context": "...", "question": "Who signed it?", "answer": "The clerk"}'


class Question(NamedTuple):
    context: str
    question: str
    answer: str
    where: str  # as a message names it


def read_questions(path: str, shared_context: str | None) -> list[Question]:
    """`shared_context` serves those that have none of their own."""
    source, text = f"'{one_line(path)}'", unicodedata.normalize("NFC", read_text(path))
    is_json = text.lstrip().startswith(("{", "[")) or Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson")
    questions = []
    for place, record in (_json_records if is_json else _csv_records)(text, source):
        where = f"{place} of {source}"
        context, question, answer = (_field(record, name, where) for name in ("context", "question", "answer"))
        for name, value in (("question", question), ("answer", answer)):
            if not value:
                raise ValueError(
                    f"There is no {name} in {where}, whose fields are {quoted(list(record))}. Expected: {_EXAMPLE}"
                )
        if not context and not shared_context:
            raise ValueError(f"There is no context in {where}. Add that field, or pass the document with --text.")
        questions.append(Question(context or shared_context or "", question, answer, where))
    if not questions:
        raise ValueError(f"{source} holds no questions. Expected a line such as {_EXAMPLE}, or CSV with such columns.")
    return questions


def question_trials(questions: Sequence[Question], encode: Encode, start: list[int], limit: int | None) -> list[Trial]:
    """Each context is read once. Its questions and answers then go through the cache, each on its own."""
    trials: dict[str, Trial] = {}
    for context, question, answer, where in questions:
        if context not in trials:
            trials[context] = Trial(start + encode(context), [])
        cue = encode(asked := f"\n\nQuestion: {question}\nAnswer:")
        tokens = encode(f"{asked} {answer}")
        if tokens[: len(cue)] != cue or len(tokens) == len(cue):  # the tokenizer joined them
            tokens = cue + encode(f" {answer}")
        if limit is not None and (length := len(trials[context].prompt) + len(tokens)) > limit:
            raise ValueError(f"With its context, {where} has {length:,} tokens, past this model's limit of {limit:,}.")
        depth = found / len(context) if (found := context.lower().find(answer.lower())) >= 0 else None
        trials[context].tails.append(Tail(TASK, tokens, (Answer(len(cue), len(tokens), depth),)))
    if short := sum(len(trial.tails) for trial in trials.values() if len(trial.prompt) <= EXACT_ROWS):
        logger.warning("%d of the questions have a context so short that the pack formats keep it all exact.", short)
    return list(trials.values())


def _json_records(text: str, source: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """One value after another, or one list of them."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while (begin := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", position, begin)
        try:
            value, position = decoder.raw_decode(text, begin)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or has too long a number")
            raise ValueError(f"Line {getattr(error, 'lineno', line)} of {source} is not valid JSON: {cause}.") from None
        items = [(f"item {n}", item) for n, item in enumerate(value, 1)] if isinstance(value, list) else None
        for place, record in items if items is not None else [(f"line {line}", value)]:
            if not isinstance(record, dict):
                raise ValueError(f"In {source}, {place} is {quoted(record)}. Expected: {_EXAMPLE}")
            yield place, record
        line += text.count("\n", begin, position)


def _csv_records(text: str, source: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The header tells the delimiter. Spreadsheets may name it on a line before that."""
    text = text.lstrip()
    if text.lower().startswith("sep="):
        text = text.partition("\n")[2]
    header = text.partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t|", key=header.count), skipinitialspace=True, strict=True)
    earlier_limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        rows = [(reader.line_num, row) for row in reader if any(map(str.strip, row))]
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {source} is not valid CSV: {error}.") from None
    finally:
        csv.field_size_limit(earlier_limit)
    for line, row in rows[1:]:
        if any(map(str.strip, row[len(rows[0][1]) :])):
            raise ValueError(f"Line {line} of {source} has more fields than the header. Quote those with a delimiter.")
        yield f"line {line}", dict(zip(rows[0][1], row, strict=False))


def _field(record: Mapping[str, Any], name: str, where: str) -> str:
    by_name = {key.strip().lower(): value for key, value in record.items()}
    value = next((by_name[alias] for alias in _FIELDS[name] if by_name.get(alias) not in (None, "")), "")
    if name == "answer" and isinstance(value, list):  # data sets list the answers that they accept
        value = value[0] if value else ""
    if not isinstance(value, str | int | float):
        raise ValueError(f"The {name} in {where} is {quoted(value)}; expected text.")
    return unicodedata.normalize("NFC", str(value).strip().encode(errors="replace").decode())
