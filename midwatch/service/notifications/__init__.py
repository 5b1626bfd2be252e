"""Channels, the notification outbox and its delivery."""
