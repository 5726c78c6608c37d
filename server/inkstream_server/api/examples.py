"""The request bodies that /docs fills in, by path. Every route that takes a body needs one.

Each must succeed as it stands with any model that can do the route's job, so it is short and
names no model.
"""

_QUESTION = [{"role": "user", "content": "What is a lighthouse for?"}]

BODIES: dict[str, dict[str, object]] = {
    "/generate": {"prompt": "Once upon a time", "max_new_tokens": 24, "temperature": 0.8},
    "/tokenize": {"prompt": "Once upon a time"},
    "/detokenize": {"tokens": [10, 11, 12]},
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 24, "temperature": 0.8},
    "/v1/chat/completions": {"messages": _QUESTION, "max_tokens": 64},
    "/v1/responses": {"input": _QUESTION, "max_output_tokens": 64},
    "/v1/embeddings": {"input": ["What is a lighthouse for?", "It warns ships of rocks."]},
    "/v1/messages": {"messages": _QUESTION, "max_tokens": 64},
    "/v1/messages/count_tokens": {"messages": _QUESTION},
}
