"""Fill in an invoice with llama-cpp-python: python examples/llama_cpp_invoice.py MODEL.gguf"""

import sys
from pathlib import Path

from llama_cpp import Llama

from fsmcompile import compile_json_schema
from fsmruntime.llama_cpp import generate, gguf_vocabulary

model = Llama(sys.argv[1], verbose=False)
schema = Path(__file__).with_name("invoice.json").read_text()
table = compile_json_schema(schema, gguf_vocabulary(model))

messages = [{"role": "user", "content": "Write as JSON: Acme owes 102 USD for 4 servo motors."}]
[choice] = generate(model, table, messages, max_tokens=400, temperature=0)["choices"]
if choice["finish_reason"] == "length":
    sys.exit(f"The invoice was cut off at max_tokens: {choice['message']['content']}")
print(choice["message"]["content"])
