"""Have a small model reason and then call a tool, in Qwen3's format, and parse the call."""

import json
import re

from transformers import AutoModelForCausalLM, AutoTokenizer

from fsmcompile import Vocabulary, compile_tools
from fsmruntime.transformers import generate

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def make_tool(name: str, **properties: object) -> dict[str, object]:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"name": name, "inputSchema": schema}


TOOLS = [
    make_tool("get_weather", city={"type": "string"}),
    make_tool("set_timer", minutes={"type": "integer", "minimum": 1}),
]


def make_example_turns(
    question: str, reasoning: str, name: str, **arguments: object
) -> list[object]:
    call = json.dumps({"name": name, "arguments": arguments})
    reply = f"<think>{reasoning}</think>\n\n<tool_call>\n{call}\n</tool_call>"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


# This model was not trained to reason, so the chat includes two examples.
chat = [
    {"role": "system", "content": f"Think, then call one of these tools: {json.dumps(TOOLS)}"},
    *make_example_turns("Is it hot in Rome?", "I need Rome's weather.", "get_weather", city="Rome"),
    *make_example_turns("Wake me in 5 minutes.", "I need a timer.", "set_timer", minutes=5),
    {"role": "user", "content": "What is the weather like in Oslo?"},
]
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
vocabulary = Vocabulary.from_tokenizer(tokenizer)
table = compile_tools(TOOLS, vocabulary, family="qwen_3", tool_choice="required")
(reply,) = generate(model, tokenizer, table, chat, max_new_tokens=100)
if not reply.complete:
    raise SystemExit(f"The reply was cut off at max_new_tokens: {reply.text}")

reasoning_blocks = re.findall("<think>(.*)</think>", reply.text, re.DOTALL)
calls = map(json.loads, re.findall("<tool_call>(.*)</tool_call>", reply.text, re.DOTALL))
print("Reasoning:", *reasoning_blocks)
for call in calls:
    print("Call:", call["name"], call["arguments"])
