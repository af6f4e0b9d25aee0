"""Engines turn token ids into sampled token ids. They know nothing of chats."""
