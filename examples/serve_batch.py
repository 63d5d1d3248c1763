"""A decoding loop on `DeviceTables`: each row has its own table and its own token budget."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fsmcompile import Vocabulary, compile_json_schema, compile_regex
from fsmruntime.torch import DeviceTables

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "cuda" if torch.cuda.is_available() else "cpu"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(device)
vocabulary = Vocabulary.from_tokenizer(tokenizer)
year = compile_regex("[0-9]{4}", vocabulary)
names = compile_json_schema({"type": "array", "items": {"type": "string"}}, vocabulary)

tables = DeviceTables([year, names], device)
prompts = ["Apollo 11 landed in ", "planets =", "planets ="]
limits = [8, 8, 16]
states = tables.start([0, 1, 1], limits)
budgets = torch.tensor(limits, device=device)

inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(device)
input_ids, attention_mask = inputs.input_ids, inputs.attention_mask
with torch.inference_mode():
    for position in range(max(limits)):
        logits = model(input_ids, attention_mask=attention_mask, logits_to_keep=1).logits[:, -1]
        tables.mask_logits(logits, states, budgets - position)
        tokens = logits.argmax(1)
        states = tables.advance(states, tokens)
        input_ids = torch.cat([input_ids, tokens[:, None]], 1)
        attention_mask = torch.nn.functional.pad(attention_mask, (0, 1), value=1)

for prompt, row in zip(prompts, input_ids[:, -max(limits) :].tolist(), strict=True):
    print(prompt + vocabulary.decode(row).decode())
