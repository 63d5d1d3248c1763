"""Fill in an invoice with vLLM's `LLM`, without a server.

LMFE_COMPILE_SERVE=on python examples/vllm_invoice.py MODEL
"""

import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

if __name__ == "__main__":
    schema = Path(__file__).with_name("invoice.json").read_text()
    [reply] = LLM(sys.argv[1]).chat(
        [{"role": "user", "content": "Write as JSON: Acme owes 102 USD for 4 servo motors."}],
        SamplingParams(max_tokens=400, structured_outputs=StructuredOutputsParams(json=schema)),
    )
    [output] = reply.outputs
    if output.finish_reason == "length":
        sys.exit(f"The invoice was cut off at max_tokens: {output.text}")
    print(output.text)
