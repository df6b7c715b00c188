"""Serves OpenAI's Responses API and Anthropic's Messages API on any engine that can chat.

translator.py has a `*_request` module turn the request into a chat request, and gives that to the model's
handler. The handler passes the model's output to a `*_writer`, which makes the API's events and its answer.
"""
