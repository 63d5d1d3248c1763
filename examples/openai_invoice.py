"""Have vLLM or SGLang fill in an invoice. The client does not import lmfe-compile.

scripts/serve-cpu vllm --port 8000    # or sglang
python examples/openai_invoice.py
"""

from typing import Literal

from openai import OpenAI
from pydantic import BaseModel, Field


class Invoice(BaseModel):
    customer: str
    total: float = Field(gt=0)
    currency: Literal["USD", "EUR"]


client = OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none")
reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Write as JSON: Acme owes 102 USD for 4 servo motors."}],
    response_format=Invoice,
    max_tokens=100,  # `parse` raises LengthFinishReasonError if the reply reaches this.
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
