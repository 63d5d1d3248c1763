"""Generate invoices with transformers, and report those that the token limit truncated."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from fsmcompile import Vocabulary, compile_json_schema
from fsmruntime.transformers import generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
schema = Path(__file__).with_name("invoice.json").read_text()
table = compile_json_schema(schema, Vocabulary.from_tokenizer(tokenizer))

chats = [
    [{"role": "user", "content": f"Write an invoice for {goods}, as JSON."}]
    for goods in ("two desk lamps", "a bicycle repair")
]
for output in generate(model, tokenizer, table, chats, max_new_tokens=256):
    print(output.value if output.complete else f"Cut off at max_new_tokens: {output.text}")
