"""Checkpoints whose chats have thoughts and tools, and a tiny Qwen3 that is trained to use both."""

import json
import random

import tokenizers
import torch
from tokenizers import AddedToken, decoders, pre_tokenizers, trainers

from omnihal.models.text import SIZES

SPECIAL = ("<|im_end|>", "<|im_start|>", "<|python_tag|>")
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_TOOLS = """{% if tools %}<|im_start|>system
{% for tool in tools %}{{ LISTED }}
{% endfor %}<|im_end|>
{% endif %}"""
_HERMES_TURNS = """{% for m in messages %}
{% if m.role == 'tool' %}<|im_start|>user
<tool_response>
{{ m.content }}
</tool_response><|im_end|>
{% else %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}{{ THOUGHT }}{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endif %}{% endfor %}"""
_REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n{{ OPENING }}{% endif %}"
_THOUGHT = r"'<think>\n' + m.reasoning_content + '\n</think>\n\n'"
_SWITCH = r"'<think>\n\n</think>\n\n' if enable_thinking is false"


def _template(turns, listed="tool | tojson", thought="''", opening="''"):
    whole = _TOOLS + turns + _REPLY
    return whole.replace("LISTED", listed).replace("THOUGHT", thought).replace("OPENING", opening)


QWEN2 = _template(_HERMES_TURNS)
QWEN3 = _template(_HERMES_TURNS, thought=_THOUGHT, opening=_SWITCH)
ALWAYS_THINKS = _template(_HERMES_TURNS, thought=_THOUGHT, opening=r"'<think>\n'")
LLAMA = _template("""{% for m in messages %}<|im_start|>{{ 'ipython' if m.role == 'tool' else m.role }}
{% if 'tool_calls' not in m %}{{ m.content | trim }}
{%- elif m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}
{%- else %}{% set f = m.tool_calls[0].function %}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- endif %}<|im_end|>
{% endfor %}""")
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    + _REPLY.replace("OPENING", "''")
)
_TRAINED = _template(_HERMES_TURNS, "tool.function.name", _THOUGHT, _SWITCH)
"""It lists only the tools' names, since a few seconds of training do not teach a model to skip the rest."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The sky over a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
REPORT = {
    "type": "object",
    "properties": {"city": {"enum": ["Rome", "Paris"]}, "sky": {"enum": ["grey", "sunny"]}},
    "required": ["city", "sky"],
    "additionalProperties": False,
}
HELLO, ASK, ASK_TWO = "Hello", "How is the weather in Paris?", "And in Zürich and Rome?"
ANSWER, REPORTED = "It is sunny in Paris.", {"city": "Paris", "sky": "sunny"}


def user(text):
    return {"role": "user", "content": text}


def save_chat_files(folder, template, tags=TAGS, special=SPECIAL, corpus=(ASK, ANSWER, QWEN3)):
    """All of a checkpoint but its weights. Tags that are in neither `tags` nor `special` are spelt out."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=480, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = SIZES["tiny-text"]["config.json"] | {"eos_token_id": tokenizer.token_to_id("<|im_end|>")}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return tokenizer


def _lessons():
    """Each is the tools on offer, a chat, the thought, and the replies to it, likeliest first."""

    def said(name, **arguments):
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"<tool_call>\n{call}\n</tool_call>"

    def exchange(*cities):
        calls = [{"function": {"name": "get_weather", "arguments": {"city": city}}} for city in cities]
        results = [{"role": "tool", "content": "sunny"} for _ in cities]
        return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]

    two = "I will look.\n" + said("get_weather", city="Zürich") + "\n" + said("get_weather", city="Rome")
    yield [], [user(HELLO)], "A greeting.", ["Hello there!"]
    yield [], [user(ASK)], "I have no tool.", ["I cannot tell."] * 3 + [json.dumps(REPORTED)]
    yield ["get_weather"], [user(HELLO)], "A greeting.", ["Hello there!"]
    yield ["get_weather"], [user(ASK_TWO)], "Two cities.", [two]
    yield ["get_weather"], [user(ASK_TWO), *exchange("Zürich", "Rome")], "Now I know.", ["Both are sunny."]
    for final in ([], ["final_result"], ["Report"]):  # Frameworks get a structured answer through a tool.
        tools, ends = ["get_weather", *final], [said(name, **REPORTED) for name in final]
        yield tools, [user(ASK)], "I need the tool.", [said("get_weather", city="Paris")]
        yield (
            tools,
            [user(ASK), *exchange("Paris")],
            "Now I know.",
            ends or [ANSWER] * 3 + [json.dumps(REPORTED)],
        )


def _examples():
    """Pairs of a prompt and a reply: with and without a thought, now and in the history."""
    from transformers.utils.chat_template_utils import render_jinja_template

    for names, chat, thought, replies in _lessons():
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        for system in ([], [{"role": "system", "content": "Be brief."}]):
            for thinks, thought_before in ((True, True), (True, False), (False, False)):
                earlier = {
                    "reasoning_content": "Two cities." if chat[0] == user(ASK_TWO) else "I need the tool."
                }
                turns = [m | earlier if thought_before and "tool_calls" in m else m for m in [*system, *chat]]
                (prompt,), _ = render_jinja_template(
                    [turns],
                    tools or None,
                    chat_template=_TRAINED,
                    add_generation_prompt=True,
                    enable_thinking=thinks,
                )
                opening = f"<think>\n{thought}\n</think>\n\n" if thinks else ""
                yield from ((prompt, f"{opening}{reply}<|im_end|>") for reply in replies)


def train_qwen3(folder, steps=300):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    examples = list(_examples())
    tokenizer = save_chat_files(folder, _TRAINED, corpus=[prompt + reply for prompt, reply in examples])
    pairs = [[torch.tensor(tokenizer.encode(text).ids) for text in pair] for pair in examples]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = Qwen3Config(vocab_size=512, eos_token_id=tokenizer.token_to_id("<|im_end|>"), **sizes, **heads)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Qwen3ForCausalLM(config)
    optimizer, chooser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95)), random.Random(0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(steps):
        batch = chooser.sample(pairs, 8)
        ids = torch.nn.utils.rnn.pad_sequence([torch.cat(pair) for pair in batch], batch_first=True)
        hidden = model.model(ids).last_hidden_state
        before = torch.cat([row[len(p) - 1 :][: len(r)] for row, (p, r) in zip(hidden, batch, strict=True)])
        loss = torch.nn.functional.cross_entropy(
            model.lm_head(before), torch.cat([reply for _, reply in batch])
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    return folder
