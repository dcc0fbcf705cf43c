"""From a spec to an xgrammar grammar. This can be slow or crash, so only worker processes run it."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import xgrammar

from outrider.errors import InvalidRequestError
from outrider.grammar import ebnf
from outrider.grammar.json_schema.rules import MAX_WHITESPACE, json_rules
from outrider.grammar.json_schema.schema import Document, walk_json
from outrider.grammar.spec import json_parts, parse_structural_tag
from outrider.protocol.grammar_spec import GrammarSpec
from outrider.text.reasoning import THINK_END, THINK_START
from outrider.text.vocabulary import Vocabulary

_GAP = {"type": "regex", "pattern": r"[ \n\r\t]{0,4}"}


@dataclass
class Built:
    grammar: xgrammar.Grammar
    markers: set[int] = field(default_factory=set)  # the control tokens that the grammar names
    documents: list[Document] = field(default_factory=list)  # of a structural tag's JSON parts


def build_for_masks(spec: GrammarSpec, vocabulary: Vocabulary) -> Built:
    controls = {vocabulary.text_of(token): token for token in sorted(vocabulary.special_ids)}
    answer = _build_answer(spec, vocabulary, controls, for_check=False)
    if spec.reasoning == "none":
        return answer
    begin = THINK_START if spec.reasoning == "optional" else ""
    thought = {"type": "tag", "begin": begin, "content": {"type": "any_text"}, "end": THINK_END}
    source = _tag_source({"type": "sequence", "elements": [thought, _GAP]})
    grammar = xgrammar.Grammar.concat(xgrammar.Grammar.from_ebnf(_with_controls(source, controls)), answer.grammar)
    if spec.reasoning == "optional":
        grammar = xgrammar.Grammar.union(grammar, answer.grammar)
    return Built(grammar, answer.markers | _named_in([begin, THINK_END], controls))


def build_for_check(spec: GrammarSpec, vocabulary: Vocabulary, after_reasoning: bool) -> Built:
    """A grammar over the answer's text alone, in which JSON part i is captured under the name i."""
    answer = _build_answer(spec, vocabulary, {}, for_check=True)
    if after_reasoning:
        answer.grammar = xgrammar.Grammar.concat(xgrammar.Grammar.from_regex(_GAP["pattern"]), answer.grammar)
    return answer


def _build_answer(spec: GrammarSpec, vocabulary: Vocabulary, controls: Mapping[str, int], for_check: bool) -> Built:
    match spec.kind:
        case "json":
            (root,), rules = json_rules([(Document(json.loads(spec.source)), _max_whitespace(spec, {}))])
            return Built(xgrammar.Grammar.from_ebnf(f"root ::= {root}\n{rules}"))
        case "regex":
            return Built(xgrammar.Grammar.from_regex(ebnf.widen_hex_escapes(spec.source)))
        case "choice":
            return Built(xgrammar.Grammar.from_ebnf("root ::= " + "|".join(map(ebnf.literal, json.loads(spec.source)))))
        case "grammar":
            is_ebnf = "::=" in spec.source
            grammar = xgrammar.Grammar.from_ebnf(spec.source) if is_ebnf else xgrammar.Grammar.from_lark(spec.source)
            _refuse_endless(ebnf.text_of(grammar))
            return Built(grammar)
        case "structural_tag":
            return _build_tag(spec, vocabulary, controls, for_check)


def _build_tag(spec: GrammarSpec, vocabulary: Vocabulary, controls: Mapping[str, int], for_check: bool) -> Built:
    outermost = parse_structural_tag(spec.source)
    if spec.reasoning == "optional":
        _exclude_reasoning(outermost)

    # JSON parts go in last, so that their strings never gain control tokens.
    parts = list(json_parts(outermost))
    roots, json_source = json_rules([(document, _max_whitespace(spec, part)) for part, document in parts])
    rule_of_placeholder: dict[str, str] = {}
    for index, ((part, _), root) in enumerate(zip(parts, roots, strict=True)):
        name, attribute = f"outrider{index}", f'[capture="{index}"]' if for_check else ""
        json_source += f"{name}{attribute} ::= {root}\n"
        placeholder = f"\ue000{index}\ue000"
        part.clear()
        part.update(type="grammar", grammar=f"root ::= {ebnf.literal(placeholder)}")
        rule_of_placeholder[placeholder] = name

    _spell_out_tokens(outermost, vocabulary)
    source = _tag_source(outermost)
    _refuse_endless(source)
    source = ebnf.replace_literals(source, rule_of_placeholder.get)
    markers = _named_in((text for _, text in walk_json(outermost) if isinstance(text, str)), controls)
    grammar = xgrammar.Grammar.from_ebnf(_with_controls(source, controls) + json_source)
    return Built(grammar, markers, [document for _, document in parts])


def _exclude_reasoning(part: dict[str, Any]) -> None:
    """Free text at the start would also match the reasoning, and so allow the reply to end in the middle of it."""
    match part:
        case {"type": "any_text" | "triggered_tags" | "dispatch"}:
            part["excludes"] = [*part.get("excludes", []), THINK_START]
        case {"type": "sequence", "elements": [first, *_]} | {"type": "optional", "content": first}:
            _exclude_reasoning(first)
        case {"type": "or", "elements": [*options]}:
            for option in options:
                _exclude_reasoning(option)


def _spell_out_tokens(outermost: dict[str, Any], vocabulary: Vocabulary) -> None:
    """Turns formats that name tokens into formats over their text, since a finished reply is checked as text."""

    def text(token: int | str) -> str:
        return token if isinstance(token, str) else vocabulary.text_of(token)

    for part in [part for _, part in walk_json(outermost) if isinstance(part, dict)]:
        for key in ("begin", "end"):
            if isinstance(part.get(key), dict):
                part[key] = text(part[key]["token"])
        match part.get("type"):
            case "token":
                part.update(type="const_string", value=text(part["token"]))
            case "token_triggered_tags":
                part.update(type="triggered_tags", triggers=[text(token) for token in part.pop("trigger_tokens")])
            case "token_dispatch":
                part.update(type="dispatch", rules=[[text(token), content] for token, content in part["rules"]])
            case "any_tokens":
                part.update(type="any_text")
            case "exclude_token":
                raise InvalidRequestError('structural_tag: the format "exclude_token" is not supported')
        if "exclude_tokens" in part:
            part["excludes"] = [text(token) for token in part.pop("exclude_tokens")]


def _max_whitespace(spec: GrammarSpec, part: dict[str, Any]) -> int | None:
    stated = part.get("max_whitespace_cnt")
    return (MAX_WHITESPACE if stated is None else stated) if spec.any_whitespace else None


def _tag_source(outermost: dict[str, Any]) -> str:
    return ebnf.text_of(xgrammar.Grammar.from_structural_tag({"type": "structural_tag", "format": outermost}))


def _refuse_endless(source: str) -> None:
    # Besides trapping a reply, such a rule can send xgrammar's search for forced text into a loop.
    if endless := ebnf.endless_rules(source):
        raise InvalidRequestError(f"grammar: no finite text matches the rules {', '.join(sorted(endless)[:8])}")


def _named_in(texts: Iterable[str], controls: Mapping[str, int]) -> set[int]:
    joined = "\0".join(texts)
    return {token for text, token in controls.items() if text and text in joined}


def _with_controls(source: str, controls: Mapping[str, int]) -> str:
    """Lets each control token stand for its text wherever a literal holds that text."""

    def alternatives(text: str) -> str | None:
        present = sorted((marker for marker in controls if marker and marker in text), key=len, reverse=True)
        if not present:
            return None
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text)
        return " ".join(
            f"({ebnf.literal(piece)} | Token({controls[piece]}))" if piece in present else ebnf.literal(piece)
            for piece in pieces
            if piece
        )

    return ebnf.replace_literals(source, alternatives)
