"""The HTTP endpoint that speaks OpenAI's and Anthropic's APIs. Only `backend` is quick to import."""
