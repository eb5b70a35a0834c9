"""Uses a server through OpenAI's own client. Usage: client.py URL PROMPT ANSWER, for 24 greedy tokens."""

import sys

import openai

url, prompt, answer = sys.argv[1:]
client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False))
[model] = client.models.list().data
asked = {"model": model.id, "messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 24}

whole = client.chat.completions.create(**asked)
assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (answer, "length"), whole
*chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer, chunks
assert (chunks[-1].choices[0].finish_reason, last.usage, whole.usage.completion_tokens) == ("length", whole.usage, 24)

stopped = client.chat.completions.create(**asked, stop=answer[12:21]).choices[0]
assert (stopped.message.content, stopped.finish_reason) == (answer[:12], "stop"), stopped

for change, error, words in [({"max_tokens": 10**6}, openai.BadRequestError, "context"), ({"model": "x"}, openai.NotFoundError, model.id)]:
    try:
        client.chat.completions.create(**asked | change)
    except error as refusal:
        assert words in refusal.message, refusal
    else:
        raise AssertionError(change)
