"""Calls the URL given with OpenAI's own client, and prints what that returned."""

import json
import sys

from openai import OpenAI

client = OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="planted-key", max_retries=0)
question = [{"role": "user", "content": "What is the capital of France?"}]


def chat(id, **options):
    options = {"model": "smol", "messages": question, "max_tokens": 10, "temperature": 0} | options
    return client.chat.completions.create(**options, extra_headers={"x-request-id": id})


whole = chat("whole")
chunks = chat("streamed", stream=True, stream_options={"include_usage": True})
streamed = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
with chat("abandoned", stream=True, max_tokens=1000, extra_body={"ignore_eos": True}) as chunks:
    begun = next(text for chunk in chunks if (text := chunk.choices[0].delta.content))
vectors = client.embeddings.create(
    model="smol", input=["one", "two"], extra_headers={"x-request-id": "vectors"}
)
returned = {"whole": whole.choices[0].message.content, "tokens": whole.usage.completion_tokens}
returned |= {"streamed": streamed, "begun": begun, "vectors": [item.embedding for item in vectors.data]}
print(json.dumps(returned))
