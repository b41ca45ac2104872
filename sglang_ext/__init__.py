"""The SGLang adapter. Private."""
