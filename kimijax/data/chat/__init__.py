"""Conversations to token ids and back, by a tokenizer's chat template."""

from kimijax.data.chat.format import Chat, Example
from kimijax.data.chat.messages import Message
from kimijax.data.chat.template import Parser

__all__ = ["Chat", "Example", "Message", "Parser"]
