"""The user's own questions and answers, from a JSON Lines or a CSV file."""

from __future__ import annotations

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kvpack.measuring.tasks import Trial, Writing
from kvpack.measuring.tokens import Tokenizer
from kvpack.methods.pages import EXACT_ROWS
from kvpack.plumbing.files import MAX_TEXT_BYTES, read_text
from kvpack.plumbing.notices import logger
from kvpack.plumbing.text import one_line, quoted

TASK = "questions"
#: The most tokens of an answer, unless `--steps` says otherwise.
ANSWER_TOKENS = 96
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
    accepted: tuple[str, ...]
    where: str  # as a message names it


def read_questions(path: str, shared_context: str | None) -> list[Question]:
    """`shared_context` serves those that have none of their own."""
    source, text = f"'{one_line(path)}'", unicodedata.normalize("NFC", read_text(path))
    is_json = text.lstrip().startswith(("{", "[")) or Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson")
    questions = []
    for place, record in (_json_records if is_json else _csv_records)(text, source):
        where = f"{place} of {source}"
        contexts, asked, accepted = (_field(record, name, where) for name in ("context", "question", "answer"))
        context = "".join(contexts)
        for name, value in (("question", asked), ("answer", accepted)):
            if not value:
                raise ValueError(
                    f"There is no {name} in {where}, whose fields are {quoted(list(record))}. Expected: {_EXAMPLE}"
                )
        if not context and not shared_context:
            raise ValueError(f"There is no context in {where}. Add that field, or pass the document with --text.")
        questions.append(Question(context or shared_context or "", asked[0], accepted, where))
    if not questions:
        raise ValueError(f"{source} holds no questions. Expected a line such as {_EXAMPLE}, or CSV with such columns.")
    return questions


def question_trials(questions: Sequence[Question], tokenizer: Tokenizer, limit: int | None, most: int) -> list[Trial]:
    """Each context is read once. The model then answers each of its questions, in a chat if it has a template."""
    before, after = tokenizer.turn or (list(tokenizer.start), tokenizer.encode("\nAnswer:"))
    trials: dict[str, Trial] = {}
    for context, question, accepted, where in questions:
        if context not in trials:
            trials[context] = Trial(before + tokenizer.encode(context), [])
        cue = tokenizer.encode(f"\n\n{'' if tokenizer.turn else 'Question: '}{question}") + after
        length = len(trials[context].prompt) + len(cue)
        if limit is not None and (needed := length + len(tokenizer.encode(f" {accepted[0]}"))) > limit:
            raise ValueError(f"With its context, {where} has {needed:,} tokens, past this model's limit of {limit:,}.")
        depth = found / len(context) if (found := context.lower().find(accepted[0].lower())) >= 0 else None
        room = most if limit is None else min(most, limit - length)
        trials[context].writings.append(Writing(TASK, cue, room, None, question, accepted, depth))
    if short := sum(len(trial.writings) for trial in trials.values() if len(trial.prompt) <= EXACT_ROWS):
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


def _field(record: Mapping[str, Any], name: str, where: str) -> tuple[str, ...]:
    """Its text, if it has any. Data sets list all the answers that they accept."""
    by_name = {key.strip().lower(): value for key, value in record.items()}
    value = next((by_name[alias] for alias in _FIELDS[name] if by_name.get(alias) not in (None, "")), "")
    values = value if name == "answer" and isinstance(value, list) else [value]
    if not all(isinstance(each, str | int | float) for each in values):
        raise ValueError(f"The {name} in {where} is {quoted(value)}; expected text.")
    texts = (unicodedata.normalize("NFC", str(each).strip().encode(errors="replace").decode()) for each in values)
    return tuple(filter(None, texts))
