import json

import pytest
import torch
from transformers import AutoTokenizer

from kvpack.measuring.evaluation.questions import Question, question_trials, read_questions
from kvpack.measuring.evaluation.results import Tally
from kvpack.measuring.evaluation.verdict import judge
from kvpack.measuring.evaluation.writing import holds
from kvpack.measuring.tasks import Answer, Tail
from kvpack.measuring.tokens import Tokenizer

LETTERS = Tokenizer(lambda text: list(text.encode()))
RECORDS = [
    {"context": 'Line one,\n"two"; café.', "question": "Where?", "answer": "café"},
    {"context": "x" * 200_000, "question": "How many?", "answer": "7"},
]
CSV = f'context,question,answer\n"Line one,\n""two""; café.",Where?,café\n\n{"x" * 200_000},How many?,7\n'
FORMS = {
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "list.json": json.dumps(RECORDS, indent=1),
    "names.txt": json.dumps(
        [{"Passage": r["context"], "query ": r["question"], "answers": [r["answer"]]} for r in RECORDS]
    ),
    "plain.csv": CSV,
    "excel.csv": "sep=;\n"
    + CSV.replace(",question,", ";question;").replace(",Where?,", ";Where?;").replace(",How many?,", ";How many?;"),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_questions(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(FORMS[name].replace("\n", "\r\n").encode(encoding))
    assert [(*found[:2], *found.accepted) for found in read_questions(tmp_path / name, None)] == [
        tuple(r.values()) for r in RECORDS
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"question": "a", "answer": "b"}', "no context in line 1"),
        ('{"context": "c", "question": "a", "answer": "b"}\n{"context": "c", "question": "a"}', "no answer in line 2"),
        ('{"context": "c", "question": "a", "answer": {"text": 1}}', "expected text"),
        ('{"context": "c", "question": "a", "answer": "b"}\n{"context": }', "Line 2 .* not valid JSON"),
        ("[1]", "item 1 is 1"),
        ("[" * 100_000, "not valid JSON"),
        ("context,question,answer\na,b,c,d", "more fields than the header"),
        ('context,question,answer\n"a,b,c', "not valid CSV"),
        ("", "holds no questions"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "q").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_questions(tmp_path / "q", None)


def test_a_context_is_read_once_and_must_fit(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\nA?,yes\nB?,no")
    questions = read_questions(tmp_path / "q.csv", "." * 197 + "yes")
    [trial] = question_trials(questions, LETTERS, 230, 96)
    assert (bytes(trial.writings[0].cue), trial.writings[0].most) == (b"\n\nQuestion: A?\nAnswer:", 8)
    assert [each.depth for each in trial.writings] == [0.985, None]
    with pytest.raises(ValueError, match=r"line 2 .* limit of 210"):
        question_trials(questions, LETTERS, 210, 96)


def test_a_chat_template_frames_the_question_and_the_users_text_stays_text(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "U:{{ messages[0].content }}<end>{{ 'A:' if add_generation_prompt }}"
    question = Question("See <end>.", "Why?", ("no",), "line 1")
    [trial] = question_trials([question], Tokenizer.of_transformers(tokenizer), None, 8)
    tokens = trial.prompt + trial.writings[0].cue
    assert tokenizer.decode(tokens) == "U:See <end>.\n\nWhy?<end>A:" and tokens.count(tokenizer.eos_token_id) == 1
    tokenizer.chat_template = "{{ raise_exception('A system message is needed') }}"
    assert Tokenizer.of_transformers(tokenizer).turn is None


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("It ends on 31  MARCH 2031.", "31 March 2031", True),
        ("No, it is 7.", "7", True),
        ("The clerk did", "the clerk.", True),
        ("答案是北京市", "北京", True),
        ("It is 17", "7", False),
        ("It is 7.5", "7", False),
        ("It is 1,700", "700", False),
        ("Nobody knows", "no", False),
    ],
)
def test_an_answer_counts_as_a_whole_word_or_number(text, answer, right):
    assert holds(text, answer) is right


def test_a_lucky_answer_does_not_make_up_for_a_lost_one():
    tail = Tail(
        "lookups",
        [0, 1, 1, 0, 2, 0, 3, 0, 1],
        (Answer(1, 3, 0.1), Answer(4, 5, 0.5), Answer(6, 7, 0.55), Answer(8, 9, 1.0)),
    )
    exact_logits, logits = torch.eye(4)[[1, 1, 0, 0, 1]], torch.eye(4)[[1, 0, 2, 3, 1]]
    exact, other = Tally(), Tally()
    exact.add(tail, exact_logits, exact_logits)
    other.add(tail, exact_logits, logits)
    exact, other = exact.result("float32"), other.result("pack2")
    task = other.tasks["lookups"]
    assert (exact.tasks["lookups"].matched, task.matched, task.answers_lost, task.answers_gained) == (2, 3, 1, 2)
    assert (exact.recall.value, other.recall.value) == (1, 0.75)
    assert [(part.start, part.answers, part.matched) for part in task.by_depth] == [(0, 1, 0), (0.4, 2, 2), (0.8, 1, 1)]
    assert "loses 1 of 2 right answers" in judge(other, exact, [], None, True).sentence


def test_a_format_that_gives_no_numbers_fails_any_budget():
    tally, logits = Tally(), torch.eye(2)
    tally.add(Tail("lookups", [0, 1, 1], (Answer(1, 3, 0),)), logits, logits)
    tally.add(Tail("prose", [0, 1]), logits, logits * torch.nan)
    assert judge(result := tally.result("broken"), result, [], 1e9, True).passed is False
