"""Stoker serves open language models behind one OpenAI-compatible address."""
