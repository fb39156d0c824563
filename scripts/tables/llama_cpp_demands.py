"""Writes what llama.cpp demands of a GGUF, from the source of its loader.

    python scripts/tables/llama_cpp_demands.py PATH/TO/llama.cpp RELEASE

The loaders in `src/models` are straight lists of `get_key` and `create_tensor`, under a few conditions. This reads
that much of C++. What it cannot read becomes `?`, of which nothing is claimed.
`arch/llama_cpp/demands` explains the rows.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

TABLE = Path(__file__).resolve().parents[2] / "crates/ckpt/src/arch/llama_cpp/demands/table.jsonl"
UNKNOWN = "?"
# The sizes that every loader has, each with the fields of `llama_hparams` that it comes from.
SIZES = {
    "n_layer": "n_layer_all n_layer_nextn",
    "n_layer_all": "n_layer_all",
    "n_layer_nextn": "n_layer_nextn",
    "n_embd": "n_embd",
    "n_ctx_train": "n_ctx_train",
    "n_ff": "n_ff_arr",
    "n_head": "n_head_arr",
    "n_head_kv": "n_head_kv_arr",
    "n_embd_head_k": "n_embd_head_k_full n_embd_head_k_swa",
    "n_embd_head_v": "n_embd_head_v_full n_embd_head_v_swa",
    "n_rot": "n_rot_full n_rot_swa",
    "n_expert": "n_expert",
    "n_expert_used": "n_expert_used_arr",
    "n_vocab": "",
    "n_token_types": "",
}
PRODUCTS = {"n_embd_k_gqa": "n_embd_head_k", "n_embd_v_gqa": "n_embd_head_v", "n_embd_gqa": "n_embd_head_v"}
# As flags, which are added up: only a tensor whose flags come to 0 is required.
FLAGS = {"TENSOR_DUPLICATED": "0", "TENSOR_SKIP_IF_VIRTUAL": "0", "TENSOR_NOT_REQUIRED": "1"}
OPERATORS = {"&&": "and", "||": "or", "!": "not", "/": "//", "|": "+"}
TOKEN = re.compile(r"[A-Za-z_][\w.]*|\d+|&&|\|\||[=!<>]=|\S")
CAST = re.compile(r"\((?:const )?(?:u?int\d*(?:_t)?|size_t)\)|static_cast<\w+>|\b(?:u?int\d+_t)(?=\()")
Facts = dict[str, Any]


def without_comments(code: str) -> str:
    return re.sub(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', lambda found: found[1] or "", code, flags=re.S)


def closing(code: str, start: int) -> int:
    """The position after the bracket that closes the one at `start`."""
    depth = 0
    for found in re.compile(r'"(?:\\.|[^"\\])*"|[(){}\[\]]').finditer(code, start):
        depth += (found[0] in "({[") - (found[0] in ")}]")
        if depth == 0:
            return found.end()
    raise ValueError(code[start : start + 80])


def split(code: str, separator: str) -> list[str]:
    """At each `separator` that is in no bracket or string."""
    parts, start, at = [], 0, 0
    while at < len(code):
        if code[at] in '({["':
            at = closing(code, at)
        elif code.startswith(separator, at):
            parts.append(code[start:at].strip())
            start = at = at + len(separator)
        else:
            at += 1
    return [*parts, code[start:].strip()]


def calls(code: str, name: str) -> Iterator[tuple[str, list[str]]]:
    for found in re.finditer(rf"\b({name})\(", code):
        yield found[1], split(code[found.end() : closing(code, found.end() - 1) - 1], ",")


def body_of(code: str, function: str) -> str | None:
    found = re.search(rf"{re.escape(function)}\([^{{;]*\{{", code)
    return found and code[found.end() : closing(code, found.end() - 1) - 1]


@dataclass
class Statement:
    """`head` is an `if`'s condition, a loop's header, or all of a plain statement."""

    keyword: str
    head: str = ""
    body: list["Statement"] = field(default_factory=list)
    otherwise: list["Statement"] = field(default_factory=list)


def statement(code: str) -> tuple[Statement, str]:
    code = code.lstrip()
    if code.startswith("{"):
        end = closing(code, 0)
        return Statement("{", body=statements(code[1 : end - 1])), code[end:]
    if found := re.match(r"(if|for|while|switch)\s*\(", code):
        end = closing(code, found.end() - 1)
        head, keyword = code[found.end() : end - 1], found[1]
        if keyword == "switch":
            after = closing(code, end)
            return Statement("", code[:after]), code[after:]
        body, rest = statement(code[end:])
        if keyword == "if" and (found := re.match(r"\s*else\b", rest)):
            otherwise, rest = statement(rest[found.end() :])
            return Statement(keyword, head, [body], [otherwise]), rest
        return Statement(keyword, head, [body]), rest
    at = 0
    while at < len(code) and code[at] != ";":
        at = closing(code, at) if code[at] in '({["' else at + 1
    return Statement("", code[:at]), code[at + 1 :]


def statements(code: str) -> list[Statement]:
    found = []
    while code.strip():
        first, code = statement(code)
        found.append(first)
    return found


class Source:
    def __init__(self, root: Path) -> None:
        def read(*paths: Path) -> str:
            return without_comments("\n".join(path.read_text() for path in paths))

        self.model, self.vocabulary = read(root / "llama-model.cpp"), read(root / "llama-vocab.cpp")
        self.files = [read(path) for path in sorted((root / "models").glob("*.cpp"))]
        self.names = dict(re.findall(r'\{\s*(LLM_\w+),\s*"(.*?)"\s*\}', read(root / "llama-arch.cpp")))
        self.parents = dict(re.findall(r"struct (\w+) : public (llama_model_\w+)", read(root / "models/models.h")))
        self.zeros = set(re.findall(r"int\d+_t\s+(\w+)\s*= 0;", read(root / "llama-hparams.h"))) | {"n_ff_exp_arr"}
        self.common = body_of(self.model, "llama_model_base::load_hparams") or ""

    def architectures(self) -> Iterator[tuple[str, str]]:
        for cases, name in re.findall(r"((?:case LLM_ARCH_\w+:\s*)+)return new (\w+)", self.model):
            yield from ((self.names[case], name) for case in re.findall(r"LLM_ARCH_\w+", cases))

    def method(self, name: str, method: str) -> tuple[str, str]:
        """Its body, and the file that has it."""
        for code in self.files:
            if f"{name}::{method}(" in code and (body := body_of(code, f"{name}::{method}")) is not None:
                return body, code
        return self.method(self.parents[name], method) if name in self.parents else ("", "")

    def key(self, constant: str) -> str:
        return str(self.names[constant]).replace("%s", "*")

    def reads(self, code: str) -> Facts:
        """The keys that `code` reads, each with whether it takes a list."""
        found: Facts = {}
        for function, (key, *_) in calls(code, "get_key|get_key_or_arr|get_arr|get_arr_n"):
            if key in self.names:
                found[self.key(key)] = found.get(self.key(key), False) or function != "get_key"
        return found


@dataclass(frozen=True)
class Context:
    """The conditions of a statement, and the local names that it sees."""

    when: tuple[str, ...] = ()
    local: dict[str, str] = field(default_factory=dict)
    is_in_a_layer: bool = False

    def given(self, *conditions: str) -> "Context":
        return replace(self, when=tuple(dict.fromkeys(self.when + conditions)), local=dict(self.local))


class Loader:
    def __init__(self, source: Source, name: str) -> None:
        self.source = source
        settings, _ = source.method(name, "load_arch_hparams")
        loading, self.file = source.method(name, "load_arch_tensors")
        self.code = f"{settings}\n{loading}"
        self.assigned = set(re.findall(r"hparams\.(\w+)(?:\[[^\]]*\])?\s*(?:[-+*/|]?=(?!=)|\.begin|\.fill)", self.code))
        # A setting is known if it is read from one key whatever the others say, and never changed.
        self.fields: Facts = {}
        certain = "\n".join(each.head for each in statements(settings) if not each.keyword)
        for _, (key, target, *_) in calls(self.code, "get_key|get_key_or_arr|get_arr"):
            own = target.removeprefix("hparams.")
            if (
                own in self.fields
                or key not in source.names
                or key not in certain
                or own in " ".join(SIZES.values()).split()
            ):
                self.assigned.add(own)
            elif target.startswith("hparams."):
                self.fields[own] = source.key(key)
        self.used: Facts = {}
        self.keys: list[Facts] = []
        self.tensors: list[Facts] = []
        self.refusals: list[list[str]] = []
        self.is_complete = bool(loading)
        for code in (settings, loading):
            self.run(statements(code), Context())
        self.add_graph_assertions(name)

    def size(self, name: str) -> str:
        if name in PRODUCTS:
            return f"({self.size(PRODUCTS[name])} * {self.size('n_head_kv')})"
        return UNKNOWN if self.assigned & set(SIZES[name].split()) else name

    def name(self, name: str, context: Context) -> str:
        own = name.removeprefix("hparams.")
        own = f"{own}_arr" if f"{own}_arr" in self.source.zeros else own
        if name in context.local:
            return context.local[name]
        if own in SIZES or own in PRODUCTS:
            return self.size(own)
        if name in ("nf.trunk", "nf.mtp"):
            return self.size("n_layer_nextn")
        if not name.startswith("hparams.") or own in self.assigned:
            return FLAGS.get(name, UNKNOWN)
        if own not in self.fields or f"hparams.{own}" in self.source.common:
            return UNKNOWN
        self.used[own] = stated({"key": self.fields[own], "is_zero_by_default": own in self.source.zeros})
        return own

    def formula(self, code: str, context: Context) -> str:
        """In Jinja's syntax."""
        code = re.sub(r"(hparams\.\w+)\((?:i|il|0)?\)", r"\1", CAST.sub("", code)).strip()
        if len(parts := split(code, "?")) > 1:
            branches = split(parts[1], ":")
            if len(parts) > 2 or len(branches) != 2:
                return UNKNOWN
            words = [self.formula(part, context) for part in (branches[0], parts[0], branches[1])]
            return UNKNOWN if UNKNOWN in words else "({} if {} else {})".format(*words)
        words, at = [], 0
        while found := TOKEN.search(code, at):
            token, at = found[0], found.end()
            if token == "(":
                at = closing(code, found.start())
                is_a_call = bool(re.search(r"[\w\]]$", code[: found.start()]))
                words.append(UNKNOWN if is_a_call else f"({self.formula(code[found.end() : at - 1], context)})")
            elif token[0].isalpha() or token[0] == "_":
                words.append(self.name(token, context))
            else:
                words.append(
                    OPERATORS.get(token, token) if re.fullmatch(r"\d+|&&|\|\|?|[=!<>]=|[-+*/%<>!]", token) else UNKNOWN
                )
        return UNKNOWN if not words or any(UNKNOWN in word for word in words) else " ".join(words)

    def run(self, block: list[Statement], context: Context) -> None:
        context = context.given()
        for each in block:
            if each.keyword == "if":
                condition = self.formula(each.head, context)
                self.add_reads(each.head, context.given(UNKNOWN))
                self.run(each.body, context.given(condition))
                self.run(each.otherwise, context.given(negated(condition)))
            elif each.keyword == "{":
                self.run(each.body, context)
            elif each.keyword:
                self.run(each.body, self.in_loop(each.head, context))
            else:
                self.plain(each.head, context)
            if leaves(each):
                context = context.given(UNKNOWN)

    def in_loop(self, header: str, context: Context) -> Context:
        found = re.fullmatch(r"\w+ (\w+) = (.*); \1 < (.*); (?:\+\+\1|\1\+\+)", header)
        if not found or context.is_in_a_layer:
            return context.given(UNKNOWN)
        start, end = (self.formula(bound, context) for bound in found.group(2, 3))
        conditions = [f"i >= {start}"] * (start != "0") + [f"i < {end}"] * (end != "n_layer_all")
        inside = context.given(*(UNKNOWN if UNKNOWN in condition else condition for condition in conditions))
        return replace(inside, local=inside.local | {found[1]: "i"}, is_in_a_layer=True)

    def plain(self, code: str, context: Context) -> None:
        is_a_block = re.match(r"switch\b|.*?=\s*\[[&=\w, ]*\]\s*\(", code, flags=re.S)
        if is_a_block:
            context = Context(when=(UNKNOWN,))
        elif found := re.fullmatch(r"(const )?(?:u?int\w*|auto|bool|size_t)\s+(\w+)\s*=(.*)", code, flags=re.S):
            is_changed = (
                not found[1] and len(re.findall(rf"\b{found[2]}\s*[-+*/|]?=(?!=)|, {found[2]}, false", self.code)) > 1
            )
            value = UNKNOWN if is_changed else self.formula(found[3], context)
            context.local[found[2]] = value if re.fullmatch(r"\w+|\?", value) else f"({value})"
        elif code.startswith("throw") and context.when:
            self.refuse(context)
        elif code.startswith("GGML_ASSERT("):
            self.refuse(context.given(negated(self.formula(re.sub(r'&&\s*".*"', "", code[12:-1]), context))))
        if len(split(code, "?")) > 1 or len(split(code, "||")) > 1:
            context = context.given(UNKNOWN)
        self.add_reads(code, context)
        for function, arguments in calls(code, r"create_tensor\w*"):
            self.add_call(function, arguments, context)

    def refuse(self, context: Context) -> None:
        if UNKNOWN not in context.when and list(context.when) not in self.refusals:
            self.refusals.append(list(context.when))

    def add_graph_assertions(self, name: str) -> None:
        found = re.search(rf"^{name}::graph(?:<\w+>)?::graph\(.*?^\}}", self.file, flags=re.S | re.M)
        if found and "n_embd_head = hparams.n_embd_head_v()" in found[0]:
            for other in re.findall(
                r"^    GGML_ASSERT\(n_embd_head == (n_rot|hparams.n_embd_head_k\(\))\)", found[0], flags=re.M
            ):
                self.refuse(Context((self.formula(f"n_embd_head_v != {other}", Context()),)))

    def add_reads(self, code: str, context: Context) -> None:
        for _, (key, *rest) in calls(code, "get_key|get_key_or_arr|get_arr"):
            is_required = len(rest) == 1 or rest[-1] == "true" or rest[-1].startswith("hparams.n_layer")
            if is_required and key in self.source.names and UNKNOWN not in context.when:
                self.keys.append(stated({"key": self.source.key(key), "when": list(context.when)}))

    def add_call(self, function: str, arguments: list[str], context: Context) -> None:
        def add(module: str, leaf: str, axes: list[str], flags: str, unless: str = "") -> None:
            self.add_tensor([f"LLM_TENSOR_{module}", leaf, arguments[1]], axes, flags, context, unless)

        if function == "create_tensor_qkv":
            width, *outputs, flags = arguments[2:]
            fused = " + ".join(f"({output})" for output in outputs)
            add("ATTN_QKV", "weight", [width, fused], f"({flags}) | 1")
            add("ATTN_QKV", "bias", [fused], f"({flags}) | 1")
            for module, output in zip(("ATTN_Q", "ATTN_K", "ATTN_V"), outputs, strict=True):
                add(module, "weight", [width, output], flags, "attn_qkv")
                add(module, "bias", [output], f"({flags}) | 1")
        elif function == "create_tensor_gate_up_exps":
            width, inner, experts, flags = arguments[2:]
            add("FFN_GATE_UP_EXPS", "weight", [width, f"({inner}) * 2", experts], f"({flags}) | 1")
            for module in ("FFN_GATE_EXPS", "FFN_UP_EXPS"):
                add(module, "weight", [width, inner, experts], flags, "ffn_gate_up_exps")
        elif function == "create_tensor" and len(arguments) == 3 and arguments[0].startswith("tn("):
            axes = split(arguments[1].strip("{}"), ",") if arguments[1].startswith("{") else [UNKNOWN] * 4
            self.add_tensor(split(arguments[0][3:-1], ","), axes, arguments[2], context)
        else:
            self.is_complete = False

    def add_tensor(self, spelled: list[str], axes: list[str], flags: str, context: Context, unless: str = "") -> None:
        module = self.source.names.get(spelled[0])
        leaves = [part.strip('"') for part in spelled[1:] if part.startswith('"') or part in ("weight", "bias")]
        numbers = spelled[1 + len(leaves) :]
        if module is None or len(numbers) > 1:
            self.is_complete = False
            return
        if "%d" in module and [self.formula(number, context) for number in numbers] != ["i"]:
            context = context.given(UNKNOWN)
        optional = self.formula(re.sub(r"\(i != 0 \? TENSOR_DUPLICATED : 0\)", "0", flags), context)
        is_unsure = UNKNOWN in context.when or optional == UNKNOWN
        facts = {
            "name": ".".join([module.replace("%d", "*"), *leaves]),
            "shape": "" if is_unsure else ",".join(self.formula(axis, context).replace(" * ", "*") for axis in axes),
            "when": [UNKNOWN] if is_unsure else list(context.when),
            "optional": ""
            if is_unsure or optional == "0"
            else "1"
            if re.fullmatch(r"[01() +]*1[01() +]*", optional)
            else optional,
            "unless": unless,
        }
        if stated(facts) not in self.tensors:
            self.tensors.append(stated(facts))

    def facts(self) -> Facts:
        named = {
            self.source.names.get(name, "").replace("%d", "*") for name in re.findall(r"LLM_TENSOR_\w+", self.file)
        }
        is_listed = all(any(tensor["name"].startswith(name) for tensor in self.tensors) for name in named)
        has_helpers = re.search(r"\b(?!load_swa_pattern)\w*load_\w+\(", self.code)
        return stated(
            {
                "reads": self.source.reads(self.code),
                "keys": self.keys,
                "fields": self.used,
                "refusals": self.refusals,
                "tensors": self.tensors,
                "is_complete": self.is_complete and is_listed and not has_helpers,
            }
        )


def negated(condition: str) -> str:
    return UNKNOWN if condition == UNKNOWN else f"not ({condition})"


def leaves(each: Statement) -> bool:
    """Whether what follows it in its block may not be reached."""
    if each.keyword:
        return any(map(leaves, each.body + each.otherwise))
    return bool(re.match(r"(continue|return|break)\b", each.head))


def stated(facts: Facts) -> Facts:
    return {key: value for key, value in facts.items() if value}


def common(source: Source) -> Facts:
    loading = body_of(source.vocabulary, "llama_vocab::impl::load") or ""
    ids = [source.key(key) for key in dict.fromkeys(re.findall(r"\{ (LLM_KV_TOKENIZER_\w+_ID),", loading))]
    by_model = re.split(r"(?:\} else )?if \((?=tokenizer_model == )", loading)[1:]
    merging = (block.split("{")[0] for block in by_model if re.match(r"[^}]*VOCAB_TYPE_BPE;", block))
    return {
        "reads": source.reads(source.common + loading) | dict.fromkeys([*ids, "general.file_type"], False),
        "token_ids": ids,
        "tokenizers": sorted(set(re.findall(r'tokenizer_model == "(.*?)"', loading))),
        "merging_tokenizers": sorted(name for head in merging for name in re.findall(r'"(.*?)"', head)),
        "pre_tokenizers": sorted(set(re.findall(r'tokenizer_pre == "(.*?)"', loading))),
        "rope_scalings": re.findall(r'\{ LLAMA_ROPE_SCALING_TYPE_\w+,\s*"(\w+)"', source.model),
    }


def main() -> None:
    root, release = sys.argv[1:]
    source = Source(Path(root, "src"))
    rows = {"*": common(source)} | {own: Loader(source, name).facts() for own, name in source.architectures()}
    lines = (json.dumps([key, rows[key]], separators=(",", ":")) for key in sorted(rows))
    credit = f"# From llama.cpp (MIT, by the ggml authors), {release}, by scripts/tables/llama_cpp_demands.py"
    TABLE.write_text("\n".join([credit, *lines, ""]))


if __name__ == "__main__":
    main()
