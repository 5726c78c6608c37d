"""Conversations: from messages to a prompt, and from generated tokens to a reply."""
