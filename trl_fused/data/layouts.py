"""Recognises a row's layout and rewrites the row in TRL's format, with an explicit prompt."""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from os.path import commonprefix
from typing import Any

from trl_fused.data.errors import RowError, show, show_columns
from trl_fused.data.labels import LabelReader
from trl_fused.data.messages import (
    Message,
    as_structure,
    as_text,
    as_text_or_messages,
    history_turns,
    is_blank,
    turn,
)
from trl_fused.data.rows import IMAGE_COLUMNS, unread_prompt_column

# For each of TRL's columns, the names that it has in the known layouts. The first that a row has is read.
_NAMES = {
    "prompt": ("prompt", "instruction", "conversations", "messages", "input"),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "completion": ("completion", "output"),
    "label": ("label", "kto_tag"),
}
_CONVERSATION_NAMES = ("messages", "conversations")
_OPTIONAL = ("input", "system", "history", "tools", "chat_template_kwargs", *IMAGE_COLUMNS)
_KNOWN = {name for names in _NAMES.values() for name in names} | set(_OPTIONAL)
_MAP_THEM = "map your names with --prompt_column and its like (columns in load_preferences)"

Value = str | list[Message]


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


@dataclass(frozen=True)
class _Columns:
    """Which of a row's keys are read."""

    keys: dict[str, str]  # what it holds -> the key as the file spells it
    paired: bool
    prompt_name: str | None  # the prompt's key, in plain spelling


class Converter:
    """Converts the rows of one file, which must all be of one kind. See `load_preferences` for the arguments.

    A table has no null, so with `from_cells` an empty prompt, or a pair of empty answers, counts as missing.
    """

    def __init__(
        self, columns: Mapping[str, str] | None, label_threshold: float | None, as_chat: bool, *, from_cells: bool
    ) -> None:
        self._from_cells = from_cells
        self._mapped = dict(columns or {})
        if unknown := self._mapped.keys() - _NAMES.keys():
            raise ValueError(
                f"columns has the key {show_columns(sorted(unknown))}. It maps TRL's names ({', '.join(_NAMES)}) to "
                "those of the file."
            )
        self._taken = {_plain(name) for name in self._mapped.values()}
        if len(self._taken) < len(self._mapped):
            raise ValueError(f"One column is mapped twice in {self._mapped}. Name a different column for each.")
        self._wants_pairs = bool(self._mapped.keys() & {"chosen", "rejected"})
        self._wants_labels = bool(self._mapped.keys() & {"completion", "label"}) or label_threshold is not None
        if self._wants_pairs and self._wants_labels:
            raise ValueError(
                "Rows have either chosen and rejected, or a completion and a label. Pass the column names and "
                "label_threshold for one kind only."
            )
        self._read_label = LabelReader(label_threshold)
        self._as_chat = as_chat
        self._last: tuple[tuple[str, ...], _Columns] | None = None
        self._first: _Columns | None = None
        self._chat: bool | None = None
        self.layout = ""
        self.ignored: dict[str, None] = {}  # the keys that are not read, in order

    def role(self, name: str) -> str | None:
        """The plain spelling of a column's name, if a column of that name is ever read."""
        plain = _plain(name)
        return plain if plain in _KNOWN or plain in self._taken else None

    def __call__(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        columns = self._columns(raw)
        values = {role: raw[key] for role, key in columns.keys.items()}
        given = values.get("prompt")
        if isinstance(given, dict) and (inner := {_plain(k): v for k, v in given.items()}).get("messages"):  # OpenAI
            values |= {"prompt": inner["messages"], "tools": inner.get("tools") or values.get("tools")}

        prompt, answers = self._prompt_and_answers(values, columns, raw)
        prompt, answers = self._in_one_format(prompt, answers, values, columns)
        chat = isinstance(prompt, list)
        if self._chat is None:
            self._chat, self.layout = chat, _describe(columns, raw, chat)
        elif chat != self._chat:
            raise RowError(
                f"the row is {'a conversation' if chat else 'plain text'}, unlike the rows before it. Pass --as_chat "
                "(as_chat in load_preferences) to read all as conversations."
            )

        row: dict[str, Any] = {"prompt": prompt, **answers}
        if not columns.paired:
            row["label"] = self._read_label(values["label"])
        if not is_blank(values.get("tools")) and (tools := as_structure(values["tools"], "tools", list)):
            row["tools"] = to_json(tools)
        if not is_blank(settings := values.get("chat_template_kwargs")):
            row["chat_template_kwargs"] = as_structure(settings, "chat_template_kwargs", dict)
        return row | {column: values[column] for column in IMAGE_COLUMNS if not is_blank(values.get(column))}

    def _columns(self, raw: Mapping[str, Any]) -> _Columns:
        names = tuple(raw)
        if self._last is None or self._last[0] != names:
            columns = self._find_columns(names)
            self._first = first = self._first or columns
            if columns.paired != first.paired:
                raise RowError("the file mixes pairs with labelled rows. Keep each kind in a file of its own.")
            if columns.prompt_name != first.prompt_name:
                this, others = (f"in {show(c.prompt_name)}" if c.prompt_name else "missing" for c in (columns, first))
                raise RowError(f"the prompt is {this} here and {others} in the rows before. Give all rows one layout.")
            if len(self.ignored) < 100:
                self.ignored |= dict.fromkeys(name for name in names if name not in columns.keys.values())
            self._last = names, columns
        return self._last[1]

    def _find_columns(self, names: tuple[str, ...]) -> _Columns:
        present: dict[str, str] = {}
        for name in names:
            if (plain := self.role(name)) and present.setdefault(plain, name) != name:
                raise RowError(f"{show(present[plain])} and {show(name)} name the same column. Keep one.")
        keys = {}
        for role, name in self._mapped.items():
            if _plain(name) not in present:
                raise RowError(f"there is no column {show(name)} to read as {role}. Found {show_columns(names)}.")
            keys[role] = present.pop(_plain(name))
        for role, candidates in _NAMES.items():
            if role not in keys and (found := next((name for name in candidates if name in present), None)):
                keys[role] = present.pop(found)

        prompt_name = _plain(keys["prompt"]) if "prompt" in keys else None
        paired = not self._wants_labels and bool(keys.keys() & {"chosen", "rejected"})
        if paired:
            needed, unused = ["chosen", "rejected"], ["completion", "label"]
        else:  # the answer may be the last message of a conversation
            whole = prompt_name in _CONVERSATION_NAMES or "prompt" in self._mapped
            needed, unused = ["label"] if whole else ["completion", "label"], ["chosen", "rejected"]
        if missing := [role for role in needed if role not in keys]:
            advice = f"Rows need prompt, chosen and rejected, or prompt, completion and label; {_MAP_THEM}."
            if self._first is not None:
                advice = "Fill it in or remove the row."
            elif self._wants_labels and {"chosen", "rejected"} <= keys.keys():
                advice = "The rows are pairs; label_threshold and the label and completion columns are not for those."
            raise RowError(f"{missing[0]} is missing; the columns are {show_columns(names)}. {advice}")

        keys = {role: key for role, key in keys.items() if role not in unused}
        keys |= {name: present[name] for name in _OPTIONAL if name in present}
        if "prompt" in self._mapped and prompt_name != "instruction":
            keys.pop("input", None)
        return _Columns(keys, paired, prompt_name)

    def _prompt_and_answers(
        self, values: dict[str, Any], columns: _Columns, raw: Mapping[str, Any]
    ) -> tuple[Value, dict[str, Value]]:
        """The prompt once, and the answers without it."""
        roles = ("chosen", "rejected") if columns.paired else ("completion",)
        answers = {role: as_text_or_messages(values[role], role) for role in roles if role in values}
        if not answers:
            return _split_last(as_text_or_messages(values["prompt"], columns.prompt_name or "prompt"))
        if self._from_cells and columns.paired and all(map(is_blank, answers.values())):
            raise RowError("chosen and rejected are both empty. Fill them in or remove the row.")

        conversations = {role: a for role, a in answers.items() if isinstance(a, list) and _opens_a_conversation(a)}
        given = values.get("prompt") if columns.prompt_name not in _CONVERSATION_NAMES else None
        if conversations and isinstance(given, list) and given:
            prompt = as_text_or_messages(given, "prompt")
            return prompt, answers | {role: _after(prompt, answer, role) for role, answer in conversations.items()}
        if conversations:  # they hold the prompt; a text beside them is a copy of part of it
            if len(conversations) < len(answers):
                raise RowError("one answer is a whole conversation and the other is not. Give both in the same way.")
            return _split_pair(*conversations.values()) if columns.paired else _split_last(answers["completion"])

        if columns.prompt_name is not None:
            return self._given_prompt(values, columns), answers
        if not columns.paired or not all(isinstance(answer, str) for answer in answers.values()):
            raise RowError(f"there is no prompt among {show_columns(raw)}. Add one, or {_MAP_THEM}.")
        if unread := unread_prompt_column(raw, str(answers["chosen"])):
            raise RowError(
                f"there is no prompt column. If {show(unread)} is the prompt, pass it as --prompt_column (columns in "
                "load_preferences); if not, remove it."
            )
        if self._as_chat:
            raise RowError(f"as_chat needs a prompt column, to tell the user's turn from the answer; {_MAP_THEM}.")
        return _split_pair(answers["chosen"], answers["rejected"])

    def _given_prompt(self, values: dict[str, Any], columns: _Columns) -> Value:
        prompt = as_text_or_messages(values["prompt"], columns.prompt_name or "prompt")
        if isinstance(prompt, str) and not is_blank(values.get("input")):
            extra = as_text(values["input"], "input")
            if columns.prompt_name == "instruction":
                prompt = f"{prompt}\n{extra}" if prompt else extra
            elif extra.strip() not in prompt:
                raise RowError(
                    "the row has a prompt and also an input that is not part of it. To join them, name the prompt "
                    "'instruction'; to leave the input out, pass --prompt_column prompt (columns in load_preferences)."
                )
        if self._from_cells and is_blank(prompt):
            raise RowError(f"{columns.prompt_name} is empty. Fill it in or remove the row.")
        return prompt

    def _in_one_format(
        self, prompt: Value, answers: dict[str, Value], values: dict[str, Any], columns: _Columns
    ) -> tuple[Value, dict[str, Value]]:
        """All text or all messages, with the system message and the history in front of the prompt."""
        system = [] if is_blank(values.get("system")) else [turn("system", as_text(values["system"], "system"))]
        history = [] if is_blank(values.get("history")) else history_turns(values["history"])
        all_text = all(isinstance(value, str) for value in (prompt, *answers.values()))
        if all_text and not self._as_chat and columns.prompt_name != "instruction":
            if system or history:
                raise RowError(
                    f"plain text has no place for the row's {'system message' if system else 'history'}. Pass "
                    "--as_chat (as_chat in load_preferences), or remove that column."
                )
            return prompt, answers
        if isinstance(prompt, str):
            prompt = [*history, turn("user", prompt)]
        elif history and not any(message["role"] == "assistant" for message in prompt):
            opening = int(prompt[0]["role"] == "system")
            prompt = [*prompt[:opening], *history, *prompt[opening:]]
        elif any(message not in prompt for message in history):
            raise RowError("the row has a history, and other earlier turns in its prompt. Keep one of the two.")
        if prompt[0]["role"] != "system":
            prompt = system + prompt
        elif system and system[0]["content"] != prompt[0]["content"]:
            raise RowError("the row has two different system messages, in its system column and its prompt. Keep one.")
        if columns.prompt_name in _CONVERSATION_NAMES and prompt[-1]["role"] == "assistant":
            raise RowError(
                f"{columns.prompt_name} ends with an answer, and the row has other answers too. End it with the "
                "user's turn."
            )
        return prompt, {role: [turn("assistant", a)] if isinstance(a, str) else a for role, a in answers.items()}


def to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise RowError(f"a message or a tool holds a value that JSON lacks ({error}). Store it as text.") from None


def _opens_a_conversation(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "developer", "user") or (
        len(messages) > 2 and messages[1]["role"] == "user"  # the assistant greets first
    )


def _after(prompt: Any, conversation: list[Message], role: str) -> list[Message]:
    """The answer in a conversation that repeats the prompt, with or without its system message, or carries it on."""
    for repeated in (prompt, prompt[1:] if prompt[0]["role"] == "system" else prompt):
        if repeated and conversation[: len(repeated)] == repeated and len(conversation) > len(repeated):
            return conversation[len(repeated) :]
    first = conversation[0]
    if first["role"] not in ("system", "developer", prompt[-1]["role"]) and first not in prompt:
        return conversation
    raise RowError(f"{role} is a conversation that is not the prompt followed by an answer. Leave only the answer.")


def _split_last(conversation: Value) -> tuple[Value, dict[str, Value]]:
    if isinstance(conversation, str):
        raise RowError(f"completion is missing. Add that column, or {_MAP_THEM}.")
    if len(conversation) < 2 or conversation[-1]["role"] != "assistant":
        raise RowError("the conversation must have a prompt and end with the assistant's answer. Correct or remove it.")
    return conversation[:-1], {"completion": conversation[-1:]}


def _split_pair(chosen: Any, rejected: Any) -> tuple[Value, dict[str, Value]]:
    """Cuts two texts or two conversations where they part, as TRL's trainers do, leaving each an answer."""
    shortest = min(len(chosen), len(rejected))
    if isinstance(chosen, str):
        cut = len(commonprefix([chosen, rejected]))
        if 0 < cut < shortest and chosen[cut - 1] == " ":  # a word's token starts with its space
            cut -= 1
    else:
        cut = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
        if "user" in (chosen[-1]["role"], rejected[-1]["role"]):
            raise RowError("a conversation ends with the user's turn, not an answer. Correct or remove the row.")
    cut = min(cut, shortest - 1)
    if cut <= 0:
        raise RowError(
            f"chosen ({show(chosen)}) and rejected ({show(rejected)}) do not open with a shared prompt. Correct them "
            f"or, if the prompt has a column of its own, {_MAP_THEM}."
        )
    return chosen[:cut], {"chosen": chosen[cut:], "rejected": rejected[cut:]}


def _describe(columns: _Columns, raw: Mapping[str, Any], chat: bool) -> str:
    if columns.prompt_name == "instruction":
        return "Alpaca"
    if columns.prompt_name == "conversations":
        return "ShareGPT"
    if columns.paired and _plain(columns.keys["chosen"]) == "preferred_output":
        return "OpenAI"
    if not columns.paired and "completion" not in columns.keys:
        return "messages and label"
    answer = as_text_or_messages(raw[columns.keys["chosen" if columns.paired else "completion"]], "the answer")
    implicit = columns.prompt_name is None or (isinstance(answer, list) and _opens_a_conversation(answer))
    return f"TRL, {'conversational' if chat else 'text'}, {'implicit' if implicit else 'explicit'} prompt"
