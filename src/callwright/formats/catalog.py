"""The catalog of built-in formats, with their vLLM and SGLang names as aliases."""

from msgspec.structs import replace

from callwright.formats.codecs import Envelope, Json, Marked, Nested, Python, Tagged, TypeNames
from callwright.formats.description import NAMED_FORMATS, THINK_BLOCK, Block, Format, Frame

FORMATS: dict[str, Format] = {}
ALIASES: dict[str, str] = {}

# `</s>` is also an HTML end tag, so it is an end token only in the families that use it.
_COMMON_END_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|end|>",
    "<end_of_turn>",
    "<｜end▁of▁sentence｜>",
)
# Additional end tokens by format name.
_FAMILY_END_TOKENS = {
    "apertus": ("<|assistant_end|>",),
    "cohere_command": ("<|END_OF_TURN_TOKEN|>",),
    "ernie45": ("</s>", "<|end_of_sentence|>"),
    "functiongemma": ("<eos>",),
    "gemma4": ("<eos>",),
    "gigachat3": ("</s>",),
    "gigachat30": ("</s>",),
    "glm45": ("</assistant>", "<|role_end|>"),
    "glm47": ("</assistant>",),
    "hermes": ("<sep>",),
    "hunyuan_a13b": ("<|eos|>",),
    "hy_v3": ("<｜hy_eos｜>", "<｜hy_eos:opensource｜>"),
    "hy_v4": ("<｜hy_eos｜>", "<｜hy_eos:opensource｜>"),
    "k2_horizon": ("<|ifm|im_end|>",),
    "kimi_k3": ("<|end_of_msg|>",),
    "longcat": ("</longcat_s>",),
    "minimax_m2": ("[e~[",),
    "minimax_m3": ("[e~[",),
    "mistral": ("</s>",),
    "mistral_call_id": ("</s>",),
    "mistral_list": ("</s>",),
    "plamo3": ("<|plamo:eos|>",),
    "pythonic": ("<|eom|>", "<|eom_id|>"),
    "seed_oss": ("<seed:eos>",),
    "xlam": ("</s>",),
}


def get_catalog_format(name: str) -> Format:
    """Return the catalog entry for a format `name` or alias. It has no `end_tokens`."""
    return FORMATS[Format.named(name).name]


def get_end_tokens(format_name: str) -> tuple[str, ...]:
    """Return the end-of-sequence tokens that a model of this format may generate."""
    return (*_COMMON_END_TOKENS, *_FAMILY_END_TOKENS.get(format_name, ()))


def _add_end_tokens(fmt: Format) -> Format:
    """Without a chat template the model is unknown, so add every end token that it may use."""
    if fmt.message_start:  # These formats already list their end tokens in `stops`.
        return fmt
    markup = "\n".join(fmt.list_markup())
    candidates = get_end_tokens(fmt.name)
    return replace(fmt, end_tokens=tuple(token for token in candidates if token not in markup))


def _register_format(fmt: Format, *aliases: str) -> Format:
    """Add `fmt` to the catalog, under its name and its `aliases`."""
    FORMATS[fmt.name] = fmt
    ALIASES.update(dict.fromkeys(aliases, fmt.name))
    NAMED_FORMATS.update(dict.fromkeys((fmt.name, *aliases), _add_end_tokens(fmt)))
    return fmt


def _register_derived_format(
    base: Format, name: str, replacements: dict[str, str], *aliases: str
) -> Format:
    """Register a copy of `base` that has the `replacements` applied to its markup."""
    derived = _replace_markup(base, replacements)
    return _register_format(replace(derived, name=name), *aliases)


def _replace_markup(fmt: Format, replacements: dict[str, str]) -> Format:
    def apply_replacements(markup: str) -> str:
        for old, new in replacements.items():
            markup = markup.replace(old, new)
        return markup

    return fmt.map_markup(apply_replacements)


def _build_frame_variants(frame: Frame, *variants: dict[str, str]) -> tuple[Frame, ...]:
    """Return `frame`, followed by one copy for each dict of replacements in `variants`."""
    fmt = Format("", frame)
    return (frame, *(_replace_markup(fmt, replacements).frame for replacements in variants))


def _build_tag_block(name: str) -> Block:
    return Block(f"<{name}>", f"</{name}>")


_ARGUMENTS_ENVELOPE = Envelope()
_PARAMETERS_ENVELOPE = Envelope('{"name": "{name}", "parameters": ')


def _build_list_frame(
    prefix: str,
    suffix: str = "",
    envelope: Envelope = _ARGUMENTS_ENVELOPE,
    is_untagged: bool = False,
) -> Frame:
    """Return the frame for a JSON list of calls between `prefix` and `suffix`."""
    section = Block(prefix + "[", "]" + suffix)
    return Frame("", envelope, separator=", ", section=section, is_untagged=is_untagged)


# One JSON object for each call.

_hermes = _register_format(
    Format("hermes", Frame("<tool_call>\n", _ARGUMENTS_ENVELOPE, "\n</tool_call>", "\n")),
    "qwen",
    "qwen25",
    "qwen3_json",
    "trinity",
    "granite4",
    "ripple",
)
_register_format(
    replace(_hermes, name="ernie45", content=(Block("<response>\n", "\n</response>"),))
)
_register_derived_format(_hermes, "longcat", {"tool_call": "longcat_tool_call"})
_register_format(
    Format(
        "llama3_json",
        Frame("", _PARAMETERS_ENVELOPE, separator="; ", is_untagged=True),
        alternate_frames=(
            Frame("", _PARAMETERS_ENVELOPE, separator="; ", section=Block("<|python_tag|>")),
        ),
        stops=("<|eom_id|>",),
    ),
    "llama3",
    "llama4_json",
)
_register_format(
    Format(
        "internlm", Frame("<|action_start|> <|plugin|>\n", _PARAMETERS_ENVELOPE, "<|action_end|>")
    ),
    "interns1",
)
_register_format(
    Format("granite_20b", Frame("<function_call> ", _ARGUMENTS_ENVELOPE, separator="\n")),
    "granite-20b-fc",
)
_gigachat30 = Frame("<|message_sep|>\n\nfunction call<|role_sep|>\n", _ARGUMENTS_ENVELOPE)
_register_format(
    Format(
        "gigachat3",
        Frame("<|function_call|>", _ARGUMENTS_ENVELOPE),
        (_gigachat30,),
        single_call=True,
    )
)
_register_format(Format("gigachat30", _gigachat30, single_call=True))
_register_format(
    Format(
        "ergo",
        Frame("<ctrl3>", Envelope('{"name":"{name}","arguments":'), "<ctrl4>"),
        reasoning=(Block("<ctrl1>", "<ctrl2>"),),
    )
)

# One JSON list for all calls.

_register_format(Format("json_list", _build_list_frame("<tool_call>", "</tool_call>")))
_register_format(
    Format(
        "granite",
        _build_list_frame("<|tool_call|>"),
        alternate_frames=(_build_list_frame("<tool_call>"),),
        reasoning=(THINK_BLOCK, Block("Here is my thought process:", "Here is my response:")),
    )
)
_register_format(Format("phi4_mini_json", _build_list_frame("functools")))
_register_format(
    Format(
        "xlam",
        _build_list_frame("", is_untagged=True),
        alternate_frames=(
            _build_list_frame("[TOOL_CALLS]"),
            _build_list_frame("<tool_call>", "</tool_call>"),
            _build_list_frame("```json\n", "\n```", is_untagged=True),
            _build_list_frame("```\n", "\n```", is_untagged=True),
        ),
    )
)
_register_format(
    Format(
        "hunyuan_a13b",
        _build_list_frame("<tool_calls>", "</tool_calls>"),
        content=(Block("<answer>\n", "\n</answer>"),),
    )
)
_register_format(
    Format(
        "cohere_command",
        Frame(
            "",
            Envelope('{"tool_call_id": "{index}", "tool_name": "{name}", "parameters": '),
            separator=",\n    ",
            section=Block("<|START_ACTION|>[\n    ", "\n]<|END_ACTION|>"),
        ),
        reasoning=(Block("<|START_THINKING|>", "<|END_THINKING|>"),),
        content=(
            Block("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
            Block("<|START_TEXT|>", "<|END_TEXT|>"),
        ),
    ),
    "cohere_command3",
    "cohere_command4",
)
_register_format(
    Format(
        "apertus",
        Frame('{"{name}": ', Json(), "}", ", ", Block("<|tools_prefix|>[", "]<|tools_suffix|>")),
        reasoning=(Block("<|inner_prefix|>", "<|inner_suffix|>"),),
    ),
    "apertus2509",
)

# The tool name between markers, then JSON arguments.

_mistral_frames = {
    "mistral": Frame("[TOOL_CALLS]{name}[ARGS]", Json()),
    "mistral_call_id": Frame("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", Json()),
    "mistral_list": _build_list_frame("[TOOL_CALLS]", envelope=Envelope(close=', "id": "{id}"}')),
}
for _name, _frame in _mistral_frames.items():
    _other_frames = [other for other in _mistral_frames.values() if other is not _frame]
    _register_format(
        Format(
            _name,
            _frame,
            alternate_frames=(
                *_other_frames,
                Frame("[TOOL_CALLS]{name}", Json()),
                Frame("[TOOL_CALLS] {name} [ARGS]", Json()),
            ),
            reasoning=(Block("[THINK]", "[/THINK]"), THINK_BLOCK),
            ids="nine_characters",
        )
    )

_deepseek_calls = Block("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_register_format(
    Format(
        "deepseek_v3",
        Frame(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
            Json(),
            "\n```<｜tool▁call▁end｜>",
            "\n",
            _deepseek_calls,
        ),
    ),
    "deepseekv3",
)
_register_format(
    Format(
        "deepseek_v31",
        Frame(
            "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
            Json(),
            "<｜tool▁call▁end｜>",
            section=_deepseek_calls,
        ),
    ),
    "deepseekv31",
)
_kimi = Frame(
    "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>",
    Json(),
    "<|tool_call_end|>",
    section=Block("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
)
_register_format(
    Format(
        "kimi_k2",
        _kimi,
        alternate_frames=_build_frame_variants(
            _kimi, {"functions.": ""}, {":{index}": ""}, {"tool_calls_": "tool_call_"}
        ),
        reasoning=(THINK_BLOCK, Block("◁think▷", "◁/think▷")),
        ids="name_and_index",
    )
)
_register_format(
    Format(
        "plamo3",
        Frame(
            "<|plamo:begin_tool_request:plamo|>"
            "<|plamo:begin_tool_name:plamo|>{name}<|plamo:end_tool_name:plamo|>"
            "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
            Json(),
            "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
            section=Block(
                "<|plamo:begin_tool_requests:plamo|>", "<|plamo:end_tool_requests:plamo|>"
            ),
        ),
        reasoning=(Block("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),),
    )
)

# One tag for each argument.

_function = Frame(
    "<tool_call>\n<function={name}>\n",
    Tagged("<parameter={key}>\n", "\n</parameter>\n"),
    "</function>\n</tool_call>",
    "\n",
)
_function_without_start_tag = replace(_function, open="<function={name}>\n", is_untagged=True)
_qwen3_coder = _register_format(
    Format("qwen3_coder", _function, (_function, _function_without_start_tag)),
    "qwen3_xml",
    "qwen4",
    "step3p5",
    "step5",
    "nanbeige",
    "granite_toolcall_parser",
)
_register_derived_format(
    _qwen3_coder, "zaya", {"tool_call": "zyphra_tool_call"}, "zaya_xml", "zyphra_xml"
)
_mimo = _register_derived_format(
    _qwen3_coder, "mimo", {"{key}>\n": "{key}>", "\n</parameter": "</parameter"}
)
_register_derived_format(_mimo, "seed_oss", {"tool_call": "seed:tool_call", "think": "seed:think"})

_glm_lines = Tagged("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n")
_glm_pairs = Tagged("<arg_key>{key}</arg_key><arg_value>", "</arg_value>")
_glm_stops = ("<|observation|>", "<|user|>")
_glm45 = Frame("<tool_call>{name}\n", _glm_lines, "</tool_call>", "\n")
_glm47 = Frame("<tool_call>{name}", _glm_pairs, "</tool_call>")
_register_format(Format("glm45", _glm45, stops=_glm_stops), "glm", "ling3", "poolside_v1")
_register_format(Format("glm47", _glm47, stops=_glm_stops), "flint", "spark25")
_register_derived_format(Format("", _glm47), "iquest_q1", {"tool_call": "iquest_tool_call"})
_register_derived_format(Format("", _glm47, (_hermes.frame,)), "xing4_0", {"arg_": "param_"})

_multiline_section = Block("<tool_calls>\n", "\n</tool_calls>")
_hy3 = replace(_glm45, open="<tool_call>{name}<tool_sep>\n", section=_multiline_section)
for _name, _frame, _aliases in (
    ("hy_v3", _hy3, ("hunyuan",)),
    ("hy_v4", replace(_glm47, section=_build_tag_block("tool_calls")), ()),
):
    # Checkpoints append a suffix to every tag. Other suffixes are detected from the template.
    _suffixed = Format("", _frame).map_markup(lambda markup: markup.replace(">", ":opensource>"))
    _register_format(
        Format(_name, _frame, (_suffixed.frame,), (THINK_BLOCK, *_suffixed.reasoning)), *_aliases
    )

_horizon = replace(_glm45, section=_multiline_section)
_typed_pair = "<arg_key>{key}</arg_key>\n<arg_type>{type}</arg_type>\n<arg_value>"
_register_derived_format(
    Format(
        "",
        _horizon,
        alternate_frames=(
            replace(_horizon, body=replace(_glm_lines, open=_typed_pair)),
            replace(_horizon, open="<tool_call>", body=_ARGUMENTS_ENVELOPE),
        ),
        reasoning=(THINK_BLOCK, _build_tag_block("think_fast"), _build_tag_block("think_faster")),
    ),
    "k2_horizon",
    {"<": "<ifm|", "<ifm|/": "</ifm|"},
)

_invoke = Frame(
    '<invoke name="{name}">\n',
    Tagged('<parameter name="{key}">', "</parameter>\n"),
    "</invoke>",
    "\n",
    Block("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
)
_register_format(
    Format("minimax_m2", _invoke, _build_frame_variants(_invoke, {'"': "'"}, {'"': ""})),
    "minimax-m2",
)
_register_derived_format(
    Format("", _invoke, (Frame("", _ARGUMENTS_ENVELOPE, section=_invoke.section),)),
    "dots",
    {"minimax:tool_call": "dots_function_call"},
)
_register_derived_format(
    Format("", _invoke), "ernie55", {"minimax:": "ernie:", "think": "ernie:think"}
)
_register_format(
    Format(
        "step3",
        Frame(
            '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">\n',
            Tagged('<steptml:parameter name="{key}">', "</steptml:parameter>\n"),
            "</steptml:invoke><｜tool_call_end｜>",
            section=Block("<｜tool_calls_begin｜>", "<｜tool_calls_end｜>"),
        ),
    )
)
_minicpm = Frame(
    '<function name="{name}">',
    Tagged('<param name="{key}">', "</param>", cdata=True),
    "</function>",
    "\n",
)
_register_format(Format("minicpm5", _minicpm, _build_frame_variants(_minicpm, {'"': "'"})))

_dsml = Frame(
    '<｜DSML｜invoke name="{name}">\n',
    Tagged(
        '<｜DSML｜parameter name="{key}" string="{type}">',
        "</｜DSML｜parameter>\n",
        TypeNames("true", "false", "false", "false", "false", "false"),
    ),
    "</｜DSML｜invoke>",
    "\n",
    Block("\n\n<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"),
)
_dsml_json = _build_frame_variants(
    replace(_dsml, body=Json()), {'">\n': '"', "</｜DSML｜invoke>": "/>"}
)
_v32 = _register_format(Format("deepseek_v32", _dsml, (_dsml, *_dsml_json)), "deepseekv32")
_v4 = _register_derived_format(_v32, "deepseek_v4", {"function_calls": "tool_calls"}, "deepseekv4")
_register_derived_format(
    _v4, "deepseek_v41", {"tool_calls": "calls", "DSML｜": "DSML｜ "}, "deepseekv41"
)
_register_derived_format(_v4, "gigachat35", {"DSML": "GCML"}, "gigachat4")

_register_format(
    Format(
        "kimi_k3",
        Frame(
            '<|open|>call tool="{name}" index="{ordinal}"<|sep|>',
            Tagged('<|open|>argument key="{key}" type="{type}"<|sep|>', "<|close|>argument<|sep|>"),
            "<|close|>call<|sep|>",
            section=Block("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
        ),
        reasoning=(Block("<|open|>think<|sep|>", "<|close|>think<|sep|>"),),
        content=(Block("<|open|>response<|sep|>", "<|close|>response<|sep|>"),),
        stops=("<|close|>message<|sep|>",),
        ids="name_and_index",
    )
)
_register_format(
    replace(
        Format(
            "minimax_m3",
            Frame(
                '<invoke name="{name}">',
                Nested("<{key}>", "</{key}>"),
                "</invoke>",
                "\n",
                Block("<tool_call>\n", "\n</tool_call>"),
            ),
        ).map_markup(lambda markup: markup.replace("<", "]<]minimax[>[<")),
        reasoning=(_build_tag_block("mm:think"),),
    ),
    "minimax-m3",
)

# Python's call syntax, and Gemma's literals.

_python_list = Frame("{name}", Python(), "", ", ", Block("[", "]"))
_register_format(
    Format(
        "pythonic",
        replace(_python_list, is_untagged=True),
        (replace(_python_list, section=Block("<|python_start|>[", "]<|python_end|>")),),
    ),
    "llama4_pythonic",
)
_register_format(
    Format(
        "lfm2",
        replace(_python_list, section=Block("<|tool_call_start|>[", "]<|tool_call_end|>")),
        (
            _build_list_frame("<|tool_call_start|>", "<|tool_call_end|>"),
            replace(_python_list, section=Block("<|tool_call_start|>", "<|tool_call_end|>")),
        ),
    )
)
_register_format(
    Format(
        "olmo3", replace(_python_list, separator="\n", section=_build_tag_block("function_calls"))
    )
)
_register_format(
    Format(
        "gemma4",
        Frame("<|tool_call>call:{name}", Marked('<|"|>'), "<tool_call|>"),
        reasoning=(Block("<|channel>thought\n", "<channel|>"), Block("<|channel>", "<channel|>")),
        stops=("<|tool_response>", "<turn|>"),
    )
)
_register_format(
    Format(
        "functiongemma",
        Frame("<start_function_call>call:{name}", Marked("<escape>"), "<end_function_call>"),
        stops=("<start_function_response>",),
    )
)

# Formats in which a turn is a sequence of messages.

_harmony = _register_format(
    Format(
        "gpt_oss",
        Frame(
            "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>",
            Json(),
            separator="<|call|><|start|>assistant",
        ),
        alternate_frames=tuple(
            Frame(header.replace("{to}", recipient) + content_type + "<|message|>", Json())
            for recipient in ("functions.{name}", "{name}")
            for header in (
                "<|channel|>{any} to={to}",
                " to={to}<|channel|>{any}",
                " to={to}",
                "<|channel|>{any} to={to}<|channel|>{any}",
            )
            for content_type in (" {any}<|constrain|>{any}", " {any}")
        ),
        reasoning=(Block("<|channel|>analysis<|message|>", "<|end|>"),),
        content=(
            Block("<|channel|>final<|message|>"),
            Block("<|channel|>final <|constrain|>{any}<|message|>"),
            Block("<|channel|>commentary<|message|>", "<|end|>"),
        ),
        message_start="<|start|>assistant",
        stops=("<|call|>", "<|return|>"),
        single_call=True,
    ),
    "gpt-oss",
    "openai",
    "harmony",
)
_register_format(
    replace(
        _harmony,
        name="beam",
        frame=Frame(
            " to={name}<|channel|>analysis <|constrain|>xml<|message|>",
            Tagged('<rfl:parameter name="{key}">\n', "\n</rfl:parameter>"),
            separator="<|end|><|start|>assistant",
        ),
        alternate_frames=(),
        single_call=False,
    )
)
_atem = Tagged('<atem:parameter name="{key}">', "</atem:parameter>\n")
_register_format(
    Format(
        "muse",
        Frame(
            ' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n',
            _atem,
            "</atem:invoke>\n</atem:function_calls>",
            "<|eom|><|start|>assistant",
        ),
        alternate_frames=(
            Frame(
                '<atem:invoke name="{name}">',
                _atem,
                "</atem:invoke>",
                section=Block(
                    " to={any}<|message|><atem:function_calls>", "</atem:function_calls>"
                ),
            ),
        ),
        reasoning=(Block(" to=self<|message|>", "<|eom|>"),),
        content=(Block(" to=user<|message|>"), Block(" to=commentary<|message|>", "<|eom|>")),
        message_start="<|start|>assistant",
        stops=("<|eot|>",),
    ),
    "muse_glimmer",
    "musespark",
)
_register_format(
    Format(
        "inkling",
        Frame(
            "{name}<|content_invoke_tool_json|>",
            Envelope('{"name":"{name}","args":'),
            "<|end_message|>",
            "<|message_model|>",
        ),
        reasoning=(Block("<|content_thinking|>", "<|end_message|>"),),
        content=(Block("<|content_text|>", "<|end_message|>"),),
        message_start="<|message_model|>",
        stops=("<|content_model_end_sampling|>",),
    ),
    "inkling2",
)
