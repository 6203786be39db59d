"""What the worker knows of each model type, as `model_type` in a `config.json` names it.

A type without a row generates text on the planned engine if it passes a trial, and otherwise on the padded engine or
on vLLM. A row adds the faster paths, and the tests compare each path that a row claims with transformers' output.
"""
